"""Kernels for a helper card: dealing it pairs, carrying them there and back, and filling its slots."""
