"""What the user asked for: flags, their checks, and what they make of vLLM's arguments."""
