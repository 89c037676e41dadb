"""What stands between clients and vLLM's routes: who may ask, and how a request is fitted to the model."""
