"""Requests, batching, preemption and the adjuster. Integers only."""
