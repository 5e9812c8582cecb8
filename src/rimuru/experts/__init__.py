"""Where experts live, and the lanes that serve the missing ones."""
