"""Putting weights where they belong, through vLLM's quantization and loader seams."""
