"""Writes stand-in models to disk."""
