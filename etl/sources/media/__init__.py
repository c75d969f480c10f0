"""Audio clips, speech corpora and WebDataset tars."""
