"""Sharing a card's VRAM between experts, conversations and prompts."""
