"""Memory arithmetic that needs neither a GPU nor weights."""
