"""The finish stage: merge the runs, apply the fitted state, and write shards."""
