"""Kernels and lanes, timed with no server."""
