"""What `etl inspect` and `etl verify` compute."""
