"""Text files as lines: plain text and JSON."""
