"""Inspect, verify and report on a dataset."""
