"""Graphs: an adjacency built out of core, exact walks over it, and skip-gram batches from the walks."""
