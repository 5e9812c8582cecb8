"""Stand-in models, load generation and reports."""
