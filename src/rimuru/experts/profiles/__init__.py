"""Expert profiles: how often each expert is used, and the file that keeps it."""
