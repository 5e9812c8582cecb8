"""Reads weights to the places where they stay."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rimuru.checkpoint.expert_packing import Packer
from rimuru.checkpoint.source import Weights
from rimuru.distributed.group import Ranks
from rimuru.errors import StartupError
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.store import HostStore
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.matrices import Dense, Expert, Matrix
from rimuru.kernels.native.row_reader import RowReader
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import PLAIN, MatrixLayout
from rimuru.utils.progress import tracking

_ALIGNMENT = 512  # bytes
MAX_READERS = 16
_EARLY_LAYERS = 1 / 8  # of all. Dead neurons, and so outliers, gather there

Item = TypeVar("Item")


def read_all(what: str | None, items: Sequence[Item], read: Callable[[Item], None], cores: int) -> None:
    """Without `what`, the caller shows the progress."""
    if not items:
        return
    torch_threads = torch.get_num_threads()
    readers = ThreadPoolExecutor(min(cores, MAX_READERS), initializer=torch.set_num_threads, initargs=(1,))
    try:
        with tracking(f"Loading {what}", len(items)) if what else nullcontext(lambda done: None) as advance:
            for done, _ in enumerate(readers.map(read, items), start=1):
                advance(done)
    finally:
        readers.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)


def _count_once(bias: Tensor | None, ranks: Ranks) -> None:
    """The ranks' outputs are added up, so only one may add a block's last bias."""
    if bias is not None and not ranks.leads:
        bias.zero_()


def place_dense(
    weights: Weights, spec: ModelSpec, dtype: str, memory: DeviceMemory, host_embedding: Tensor | None
) -> dict[str, Dense]:
    """One allocation holds them all, since torch would round each up. `host_embedding` is bytes."""
    shapes = spec.dense_shapes()
    targets: dict[str, Dense] = {}
    if host_embedding is not None:
        rows, columns = shapes.pop("embedding")
        table = Matrix(MatrixLayout(spec.embedding_format, rows, columns, dtype), host_embedding)
        targets["embedding"] = (table,) if spec.embedding_format.quantised else table.values
    quantised = {name: weights.dense_parts(name, dtype) for name in shapes}
    layouts = {
        name: quantised[name] or (MatrixLayout(PLAIN, 1, math.prod(shape), spec.weights[name].dtype(dtype)),)
        for name, shape in shapes.items()
    }
    sizes = [part.nbytes + -part.nbytes % _ALIGNMENT for parts in layouts.values() for part in parts]
    pieces = iter(memory.take(sum(sizes), "dense weights").split(sizes))
    for name, parts in layouts.items():
        matrices = tuple(Matrix(part, next(pieces)[: part.nbytes]) for part in parts)
        targets[name] = matrices if quantised[name] else matrices[0].values.view(shapes[name])
    return targets


def load_dense(weights: Weights, spec: ModelSpec, targets: dict[str, Dense], ranks: Ranks) -> None:
    def read(name: str) -> None:
        if isinstance(target := targets[name], Tensor):
            weights.read_dense(name, target)
            if spec.weights[name].summed:
                _count_once(target, ranks)
        else:
            weights.read_parts(name, target)

    read_all("dense weights", list(targets), read, ranks.cores)


def open_tables(
    weights: Weights, spec: ModelSpec, max_tokens: int, dtype: str, device: torch.device, resources: ExitStack
) -> dict[int, RowReader]:
    """By layer. They stay where they are, on disk."""
    tables = {}
    for layer, block in spec.ngram_blocks.items():
        reader = RowReader(weights.table(layer), len(block.sizes), max_tokens, getattr(torch, dtype), device)
        tables[layer] = resources.enter_context(closing(reader))
    return tables


def load_experts(
    weights: Weights,
    spec: ModelSpec,
    layout: ExpertLayout,
    experts: list[int],
    page: Callable[[int], Tensor],
    ranks: Ranks,
) -> None:
    """Those that are packed have been seen to fit, by `load_store`."""
    if wild := _read_experts("experts", weights, spec, layout, experts, page, ranks):
        raise StartupError(
            f"the experts of layer {min(wild)} have changed since the start: put the old files back, or "
            "restart to serve the new ones"
        )


def load_store(weights: Weights, spec: ModelSpec, store: HostStore, ranks: Ranks) -> set[int]:
    """Returns layers with too many outliers to be packed, on any rank. If so, the store is unfinished.

    The pool cannot be laid out before that is known, so permanent experts are packed here on trial.
    """
    layout = store.layout
    packed = [any(format.lossless for format in page.formats) for page in layout.pages]
    on_trial = [number for number in store.permanent if packed[number // layout.per_layer]]

    def spare_page(number: int) -> Tensor:
        return torch.empty(layout.page_bytes(number), dtype=torch.uint8, device="cpu")

    wild = _read_experts("experts", weights, spec, layout, store.experts, store.page, ranks)
    wild |= _read_experts("experts on trial", weights, spec, layout, on_trial, spare_page, ranks)
    return set().union(*ranks.links.gather(sorted(wild))) if any(packed) else wild


def _read_experts(
    what: str,
    weights: Weights,
    spec: ModelSpec,
    layout: ExpertLayout,
    experts: list[int],
    page: Callable[[int], Tensor],
    ranks: Ranks,
) -> set[int]:
    """Returns layers in which an expert could not be packed. The rest of such a layer is skipped.

    The experts must then be read again. So if it is an early layer, the later ones are left for that time.
    """
    packer, wild = Packer(), set[int]()
    early = spec.expert_layers[: math.ceil(_EARLY_LAYERS * layout.layers)]

    def read(number: int) -> None:
        position, expert = divmod(number, layout.per_layer)
        layer, out = spec.expert_layers[position], Expert.at(page(number), layout.pages[position])
        if layer in wild or (layer not in early and not wild.isdisjoint(early)):
            return
        if not packer.fill(out, partial(weights.read_expert, layer, expert)):
            wild.add(layer)
        _count_once(out.down_bias, ranks)

    read_all(what, sorted(experts), read, ranks.cores)
    return wild


def read_page(
    weights: Weights, spec: ModelSpec, layout: ExpertLayout, ranks: Ranks, number: int, page: Tensor
) -> None:
    """For the disk tier, whose experts are never packed."""
    layer, expert = divmod(number, layout.per_layer)
    out = Expert.at(page, layout.pages[layer])
    weights.read_expert(spec.expert_layers[layer], expert, out)
    _count_once(out.down_bias, ranks)
