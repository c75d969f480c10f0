"""Find the duplicates among all rows of a version, from signatures that later builds reuse."""
