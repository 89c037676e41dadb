"""ggml's types, and decoding their blocks."""
