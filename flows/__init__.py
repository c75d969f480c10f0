"""Prefect flows, installed as `etl.flows`."""
