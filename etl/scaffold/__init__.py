"""`etl init`: from a look at the data to a spec that builds."""
