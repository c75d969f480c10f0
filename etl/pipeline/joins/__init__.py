"""Joins and aggregates in a build: the tables and the source's keys go through the exchange by key."""
