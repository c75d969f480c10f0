"""The build: plan, prepare, fit, finish and commit."""
