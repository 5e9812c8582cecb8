"""The prefix cache, in the pool and in the host tier."""
