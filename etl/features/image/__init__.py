"""The `image` feature type."""
