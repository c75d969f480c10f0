"""Zip archives, and the workbooks that are stored as such."""
