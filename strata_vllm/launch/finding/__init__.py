"""From the MODEL argument to files on this machine."""
