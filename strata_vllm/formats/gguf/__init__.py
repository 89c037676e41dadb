"""GGUF's headers, tensors and tokenizer."""
