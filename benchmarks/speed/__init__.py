"""How fast a server decodes, prefills and restores."""
