"""Structured outputs: grammars for schemas and tool calls, and the check of a finished reply."""
