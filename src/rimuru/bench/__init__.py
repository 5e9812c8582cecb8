"""`rimuru bench`: load generation and reports."""
