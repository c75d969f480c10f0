"""The `audio` feature type."""
