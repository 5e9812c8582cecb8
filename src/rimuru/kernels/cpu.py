"""The back end where there is no GPU: the reference kernels, with C++ for experts, quantised
matrices and small steps.
"""

import os

import torch
from torch import Tensor

from rimuru.kernels.backend import Kernels
from rimuru.kernels.native import ExpertWorkers, dense, small_steps
from rimuru.kernels.operands import ExpertPages, Lane, Placement, Routing
from rimuru.kernels.scratch import Scratch

_CACHED_SHAPES = 32  # more than the products of one step have


def bound_product_caches() -> None:
    """Call before torch's first 16-bit product, which reads these variables.

    Where the processor multiplies that type, torch keeps most of a MiB for each shape that it has seen, in
    oneDNN's cache and in its own. Both hold 1,024 by default, and each number of tokens makes new shapes.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_SHAPES))


def cpu_kernels(workers: ExpertWorkers | None) -> Kernels:
    """A model without experts has no `workers`."""

    def expert_mlp(
        x: Tensor,
        routing: Routing,
        placement: Placement,
        lanes: tuple[Lane, ...],
        pages: ExpertPages,
        outputs: Tensor,
        scratch: Scratch,
    ) -> None:
        assert workers is not None
        served = (sum(1 << lane for lane in lanes) >> placement.lanes.numpy()) & 1 == 1
        addresses = placement.pages.long().masked_fill_(torch.from_numpy(~served), -1)
        workers.multiply(pages.bytes, addresses, x, routing.ids, outputs, workers.pages.index(pages.layout))

    kernels = Kernels()
    kernels.expert_mlp = expert_mlp
    kernels.quantised_linear = dense.quantised_linear
    kernels.grouped_linear = dense.grouped_linear
    kernels.add_norm = small_steps.add_norm
    kernels.route_softmax = small_steps.route_softmax
    kernels.combine = small_steps.combine
    kernels.rope_and_store = small_steps.rope_and_store
    kernels.attend = small_steps.attend
    return kernels
