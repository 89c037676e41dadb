"""The expert cache's look-up, and the fetch of its misses."""
