"""The parts of `etl.integrations.huggingface.ShardsMixin`, one for each job."""
