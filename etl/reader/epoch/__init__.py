"""The order of an epoch and each rank's share of it, as pure functions."""
