"""The quality rules of Gopher, C4 and FineWeb. All modules but `options` and `step` import numba."""
