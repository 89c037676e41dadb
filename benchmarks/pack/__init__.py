"""Synthetic Qwen3.8-Flash-Next GGUF files ("packs"): the real geometry and quant types, with made-up weights."""
