"""VRAM that changes hands between the expert cache, prompts, conversations and other programs."""
