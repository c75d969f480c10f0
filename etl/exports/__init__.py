"""`etl export`: a version of a dataset, written in a format that other tools read."""
