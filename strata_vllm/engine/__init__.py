"""What runs in vLLM's engine and its workers."""
