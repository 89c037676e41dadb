"""What overlapped windows would gain, from the time that each stage takes alone."""
