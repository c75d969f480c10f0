"""Using a fitted state without a cluster: encoding new rows, and decoding what a model gives back."""
