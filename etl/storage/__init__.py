"""What a dataset is on disk: the store, shard files and manifests."""
