"""An external merge sort through the store, and an exchange by key on top of it."""
