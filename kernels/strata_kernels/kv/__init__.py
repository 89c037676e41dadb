"""KV in pinned RAM and the cache of its cells on the card, and attention over latents that are expanded."""
