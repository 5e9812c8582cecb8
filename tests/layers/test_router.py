from types import SimpleNamespace

import torch
from transformers import AutoConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter

from rimuru.kernels.operands import Counters, ExpertUses, Routing, SigmoidRule
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.layers.router import SigmoidRouter
from tests.support.kernels import DEVICE, ON_GPU, REFERENCE, TRITON, ints, random


def test_a_bfloat16_model_routes_in_float32_as_glm_does():
    torch.manual_seed(0)
    settings = {"n_routed_experts": 160, "n_group": 8, "topk_group": 3, "routed_scaling_factor": 2.5}
    theirs = Glm4MoeTopkRouter(AutoConfig.for_model("glm4_moe", hidden_size=256, **settings)).to(DEVICE)
    theirs.weight.data = random(160, 256, dtype=torch.bfloat16, scale=0.1).float()
    theirs.e_score_correction_bias.copy_(random(160, scale=0.1) + 5)  # releases have large ones
    x = random(50, 256, dtype=torch.bfloat16)
    _, weights, ids = theirs(x)

    kernels, scratch = TRITON if ON_GPU else REFERENCE, Scratch(DEVICE)
    batch = SimpleNamespace(kernels=kernels, scratch=scratch, linear=Linear(kernels, scratch))
    ours = SigmoidRouter(theirs.weight.data, SigmoidRule(theirs.e_score_correction_bias, 8, 3, True, 2.5))
    routing = Routing(ints(torch.zeros(50, 8)), random(50, 8), ints([0] * 160), ints(torch.zeros(160, 50)))
    uses = ExpertUses(random(50).abs(), random(160), ints([0] * Counters.SIZE).long())
    ours.choose(batch, ours.logits(batch, x), routing, uses)

    def by_expert(ids, weights):
        return torch.zeros(50, 160, device=DEVICE).scatter(1, ids.long(), weights)

    torch.testing.assert_close(by_expert(routing.ids, routing.weights), by_expert(ids, weights))
