"""Where a decode step's time and bytes go."""
