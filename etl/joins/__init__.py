"""Joins and aggregates on rows in memory. The build and `transform` share this code, so they cannot differ."""
