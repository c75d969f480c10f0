"""Rows that lie in no file, those of a query or a frame, are first copied to Parquet in the output folder."""
