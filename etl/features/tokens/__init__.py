"""The feature types that tokenize text."""
