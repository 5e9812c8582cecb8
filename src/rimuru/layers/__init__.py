"""The blocks that every model family shares."""
