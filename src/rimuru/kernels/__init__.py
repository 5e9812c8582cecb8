"""GPU and CPU kernels, each with a plain PyTorch reference."""
