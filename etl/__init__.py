"""Raw data too big for memory in, training-ready shards out."""
