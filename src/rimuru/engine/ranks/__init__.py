"""Tensor parallelism: one process for each GPU, of which the first leads and the others follow."""
