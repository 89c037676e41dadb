"""Whether a server stays right and within its memory, under load and through faults."""
