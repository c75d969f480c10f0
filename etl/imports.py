"""A setting for the processes that are ours, made before they import their libraries."""

# Importing makes very many objects and no garbage. At its default of 700, the collector takes a third of that time.
COLLECT_AFTER = 50_000
