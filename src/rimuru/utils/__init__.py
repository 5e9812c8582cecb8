"""Plumbing that knows nothing of models: units, the host, files, logs and child processes."""
