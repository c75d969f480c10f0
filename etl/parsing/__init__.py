"""Values as people write them in text: missing ones, booleans, numbers and times."""
