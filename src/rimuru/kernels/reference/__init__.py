"""Plain PyTorch kernels: the definition of each operation, and the back end where there is no GPU."""
