"""Steps: work across rows, which comes between reading the source and encoding."""
