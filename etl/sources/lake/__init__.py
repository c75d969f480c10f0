"""Lakehouse tables: Delta Lake and Iceberg."""
