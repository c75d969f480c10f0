"""Exact value-to-id tables."""
