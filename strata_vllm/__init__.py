"""Strata: a vLLM plugin that serves mixture-of-experts models larger than VRAM."""
