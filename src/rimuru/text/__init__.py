"""Tokenising, chat templates and detokenising, for the server and for `LLM` alike."""
