"""Finding and compiling every kernel before the first request."""
