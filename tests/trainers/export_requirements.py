"""What is installed to train NeMo, and to read exports and shards with other libraries."""

from tests.environments import TORCH, declared

NEMO = [TORCH, "nemo_toolkit[asr]==3.0.0", *declared("audio", "text")]
CONSUMERS = ["datasets==5.2.0", "webdataset==1.0.2", "duckdb==2.0.1", *declared("audio", "s3")]
