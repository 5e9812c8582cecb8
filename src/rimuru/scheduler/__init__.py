"""Requests, batching, preemption and the prefix cache. No tensors."""
