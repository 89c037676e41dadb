"""Trial mode: the CUDA wheel of vLLM on a machine with no GPU."""
