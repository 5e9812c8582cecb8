"""The routed experts' MLPs through a page table, and the weighted sum of their outputs."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import Counters, ExpertPages, Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.reference.activations import activated
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.reference.residual import add_norm
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.formats import Activation


def expert_mlp(
    x: Tensor,
    routing: Routing,
    placement: Placement,
    lanes: tuple[Lane, ...],
    pages: ExpertPages,
    outputs: Tensor,
    scratch: Scratch,
) -> None:
    """Fills the rows of `outputs` [T * K, hidden] whose experts are on one of `lanes`, and no others."""
    for expert, (count, page, lane) in enumerate(
        zip(routing.counts.tolist(), placement.pages.tolist(), placement.lanes.tolist(), strict=True)
    ):
        if count == 0 or lane not in lanes:
            continue
        assignments = routing.members[expert, :count]
        weights = Expert.at(pages.bytes[page * PAGE_UNIT :], pages.layout)
        outputs[assignments] = apply_expert(
            x[assignments // routing.ids.shape[1]], weights, pages.layout.activation
        )


def apply_expert(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    inner = activated(F.linear(x, dequantised(expert.gate_up), expert.gate_up_bias), activation)
    return F.linear(inner.to(x.dtype), dequantised(expert.down), expert.down_bias)


def combine(
    mixture: Mixture,
    routing: Routing,
    placement: Placement,
    residual: Residual,
    norm: Norm | None,
    counters: Tensor,
) -> None:
    """Adds the weighted outputs to the residual, counts uses by lane and clears the experts' counts.

    Without a norm, their sum replaces whatever `residual.hidden` held.
    """
    outputs = mixture.outputs.view(*routing.ids.shape, -1)
    if mixture.cpu_outputs is not None:
        from_cpu = mixture.cpu_outputs[: len(mixture.outputs)].view_as(outputs).to(outputs.device)
        outputs = torch.where((placement.lanes[routing.ids] == Lane.CPU)[..., None], from_cpu, outputs)
    total = torch.where(routing.ids[:, :1] >= 0, (outputs * routing.weights[..., None]).sum(1), 0.0)
    if mixture.shared is not None:
        total = total + mixture.shared
    if norm is None:
        residual.hidden.copy_(residual.scale * total)
    else:
        add_norm(total, residual, norm)
    counters.index_add_(0, placement.lanes, (routing.counts > 0).long())
    routing.counts.zero_()
    counters[Counters.EXPERT_NS] += time.perf_counter_ns()
