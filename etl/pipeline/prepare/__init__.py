"""The prepare stage: read each unit once, encode what needs no statistics, and stage sorted runs."""
