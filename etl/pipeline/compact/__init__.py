"""Compaction: merge small segments, from their shards alone."""
