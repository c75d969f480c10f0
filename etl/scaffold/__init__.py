"""`etl init`: sample the data and write a spec that builds."""
