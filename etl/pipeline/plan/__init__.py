"""The plan stage: decide what a build reads, keeps and fits. It writes nothing."""
