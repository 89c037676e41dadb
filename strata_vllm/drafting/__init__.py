"""MTP drafting, on vLLM's speculator."""
