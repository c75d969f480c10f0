"""Feature types, one module each."""
