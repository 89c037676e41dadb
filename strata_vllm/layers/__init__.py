"""What stands in for vLLM's modules, and the loaders that fill them."""
