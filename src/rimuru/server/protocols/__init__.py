"""Each protocol reads its requests into a `Generation`, and writes the replies in its own shapes."""
