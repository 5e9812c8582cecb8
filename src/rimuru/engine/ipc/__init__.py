"""The engine in a process of its own, and the messages that reach it."""
