"""Long prompts on int8 tensor cores, which a GeForce card runs four times as fast as its 16-bit ones."""
