"""Finding source files, cutting them into units and reading them as Arrow batches."""
