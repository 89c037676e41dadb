"""Triton kernels on ggml's packed blocks, and their host-side counterparts."""
