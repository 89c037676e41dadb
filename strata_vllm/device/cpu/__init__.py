"""vLLM with no GPU."""
