"""The feature types that read numbers and dates."""
