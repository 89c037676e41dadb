"""What runs in place of those parts of vLLM's model classes that have no kernels for gaming cards."""
