"""Routed experts: their copy in RAM, their cache in VRAM, and running a layer of them."""
