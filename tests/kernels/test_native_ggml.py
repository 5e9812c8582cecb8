"""The CPU's reads of ggml's types."""

import pytest
import torch

from rimuru.kernels.native import ExpertWorkers
from rimuru.quant.codecs.blocks import BLOCKS, Q4_K, Q6_K, Q8_0
from rimuru.quant.codecs.grids import GRIDS
from rimuru.quant.formats import ExpertFormats
from tests.support.host_experts import (
    HostExperts,
    all_to_expert_zero,
    assert_within_rounding,
    before_a_forbidden_page,
)
from tests.support.lanes import needs_native

pytestmark = needs_native


def one_expert(instruction_set, gate_up, down, hidden, width, dtype):
    formats = ExpertFormats(gate_up.sliced(hidden), down.sliced(width))
    experts = HostExperts(hidden, width, dtype, num_experts=1, top_k=1, format=formats)
    return experts, ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", BLOCKS + GRIDS, ids=str)
def test_matches_pytorch_and_reads_nothing_past_its_operands(instruction_set, dtype, format):
    for hidden, width in [(768, 96), (128, 320)]:  # superblocks of every size
        experts, workers = one_expert(instruction_set, format, format, hidden, width, dtype)
        x, ids = experts.inputs(19), all_to_expert_zero(19)
        expected, base = experts.expected(x, ids), experts.base[: 256 + experts.page_bytes]
        for tokens in (19, 2, 1):
            operands = (base, experts.addresses, x[-tokens:], ids[:tokens], torch.zeros_like(x[:tokens]))
            *operands, y = map(before_a_forbidden_page, operands)
            workers.multiply(*operands, y)
            assert_within_rounding(y, expected[-tokens:], experts.page)


def test_a_token_does_not_depend_on_its_neighbours(instruction_set):
    experts, workers = one_expert(instruction_set, Q4_K(), Q6_K(), 256, 64, torch.bfloat16)
    x, ids = experts.inputs(4), all_to_expert_zero(4)
    x[1, 5], x[2] = torch.nan, 0
    y = experts.multiply(workers, x, ids)
    assert y[1].isnan().all()
    assert not y[2].any()
    assert torch.equal(y[3:], experts.multiply(workers, x[3:], ids[:1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_activations_keep_their_precision_beside_outliers(instruction_set, dtype):
    experts, workers = one_expert(instruction_set, Q8_0(), Q4_K(), 512, 256, dtype)
    x, ids = experts.inputs(4) / 64, all_to_expert_zero(4)
    x[:, ::50] *= 256
    exact, _ = one_expert(instruction_set, Q8_0(), Q4_K(), 512, 256, torch.float32)  # the same weights
    expected = exact.expected(x.float(), ids)
    error = (experts.multiply(workers, x, ids) - expected).norm() / expected.norm()
    assert error < 0.5 * torch.finfo(dtype).eps  # what rounding the two products' results leaves
