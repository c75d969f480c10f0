"""The distribution of each stored column, by split."""
