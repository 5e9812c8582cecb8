"""A real server under a long and rude load, with every answer checked."""
