"""The routed experts' MLPs through a page table, and the weighted sum of their outputs."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import Counters, ExpertPages, Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.reference.residual import add_norm
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.formats import GATE_SLOPE, Activation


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
    gate, up = F.linear(x, dequantised(expert.gate_up), expert.gate_up_bias).float().chunk(2, dim=-1)
    if activation.kind == "gpt_oss":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        inner = gate * torch.sigmoid(GATE_SLOPE * gate) * (up + 1)
    elif activation.kind == "gelu":
        inner = F.gelu(gate, approximate="tanh") * up
    else:
        inner = F.silu(gate) * up
    return F.linear(inner.to(x.dtype), dequantised(expert.down), expert.down_bias)


def combine(
    mixture: Mixture, routing: Routing, placement: Placement, residual: Residual, norm: Norm, counters: Tensor
) -> None:
    """Adds the weighted outputs to the residual, counts uses by lane and clears the experts' counts."""
    outputs = mixture.outputs.view(*routing.ids.shape, -1)
    if mixture.cpu_outputs is not None:
        from_cpu = mixture.cpu_outputs[: len(mixture.outputs)].view_as(outputs).to(outputs.device)
        outputs = torch.where((placement.lanes[routing.ids] == Lane.CPU)[..., None], from_cpu, outputs)
    total = torch.where(routing.ids[:, :1] >= 0, (outputs * routing.weights[..., None]).sum(1), 0.0)
    add_norm(total if mixture.shared is None else total + mixture.shared, residual, norm)
    counters.index_add_(0, placement.lanes, (routing.counts > 0).long())
    routing.counts.zero_()
    counters[Counters.EXPERT_NS] += time.perf_counter_ns()
