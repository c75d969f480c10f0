"""Decoding clips and the signal processing of the `audio` feature. Its libraries are imported on use."""
