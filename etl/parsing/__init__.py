"""Parse text as people write it: missing values, booleans, numbers, amounts, lists and times."""
