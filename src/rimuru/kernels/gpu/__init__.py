"""Triton kernels. Each module has its plain twin, with the same signatures, in `reference`."""
