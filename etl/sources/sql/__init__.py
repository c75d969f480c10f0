"""The results of queries, read through ADBC."""
