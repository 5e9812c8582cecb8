"""Reads weights to the places where they stay."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from rimuru.checkpoint.source import Weights
from rimuru.experts.layout import ExpertLayout
from rimuru.host_cpus import usable_cpus
from rimuru.kernels.matrices import Expert
from rimuru.models.spec import ModelSpec, is_float32

_ALIGNMENT = 512  # bytes
_MAX_READERS = 16

Item = TypeVar("Item")


def _read_all(what: str, items: Sequence[Item], read: Callable[[Item], None]) -> None:
    if not items:
        return
    torch_threads = torch.get_num_threads()
    readers = ThreadPoolExecutor(
        min(usable_cpus(), _MAX_READERS), initializer=torch.set_num_threads, initargs=(1,)
    )
    try:
        for _ in tqdm(readers.map(read, items), f"Loading {what}", len(items), mininterval=1, delay=0.5):
            pass
    finally:
        readers.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)


def load_dense(
    weights: Weights, spec: ModelSpec, dtype: torch.dtype, device: torch.device, host_embedding: Tensor | None
) -> dict[str, Tensor]:
    """One allocation holds them all, since torch would round each up. `host_embedding` is bytes."""
    shapes, tensors = spec.dense_shapes(), {}
    if host_embedding is not None:
        tensors["embedding"] = host_embedding.view(dtype).view(shapes.pop("embedding"))
    types = {name: torch.float32 if is_float32(name) else dtype for name in shapes}
    sizes = [math.prod(shape) * types[name].itemsize for name, shape in shapes.items()]
    padded = [size + -size % _ALIGNMENT for size in sizes]
    parts = torch.empty(sum(padded), dtype=torch.uint8, device=device).split(padded)
    for (name, shape), size, part in zip(shapes.items(), sizes, parts, strict=True):
        tensors[name] = part[:size].view(types[name]).view(shape)
    _read_all("dense weights", list(tensors), lambda name: weights.read_dense(name, tensors[name]))
    return tensors


def load_experts(
    weights: Weights, spec: ModelSpec, layout: ExpertLayout, experts: list[int], page: Callable[[int], Tensor]
) -> None:
    def read(number: int) -> None:
        layer, expert = divmod(number, layout.per_layer)
        weights.read_expert(spec.expert_layers[layer], expert, Expert.at(page(number), layout.page))

    _read_all("experts", sorted(experts), read)
