"""Finding, checking and reading weights."""
