"""Checks on tensors whose addresses are handed to C++."""

import torch


def check_tensor(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous and in host memory")


def check_bytes(name: str, tensor: torch.Tensor) -> None:
    check_tensor(name, tensor, torch.uint8, (tensor.numel(),))
