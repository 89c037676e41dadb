"""Starting a server, sending it requests, and reading its metrics."""
