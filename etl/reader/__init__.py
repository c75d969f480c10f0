"""Reading shards as NumPy batches: order, fetch, collate."""
