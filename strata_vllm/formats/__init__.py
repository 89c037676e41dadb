"""Reading GGUF, safetensors and the hub. Nothing here knows a family of models."""
