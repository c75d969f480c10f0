"""Thin adapters for other trainers. Each imports its trainer, so import only the one that you use."""
