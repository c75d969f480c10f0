"""The fit stage: merge the training rows' statistics into scalers, vocabularies and buckets."""
