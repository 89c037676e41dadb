"""From flags, a model's files and the machine to a plan, and to vLLM's arguments."""
