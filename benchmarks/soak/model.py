"""The soak's checkpoint: a tiny random hybrid in BF16, with a draft head that is sometimes right."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import save_tiny
from tests.support.heads import OracleHead

FAMILY = "qwen3_5_moe"
_BRANCH_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")


def save_model(folder):
    """Returns the model in transformers: in float32, with the checkpoint's values."""
    model = save_tiny(FAMILY, folder, dtype="bfloat16")
    _route_by_token(model)
    own = {name.replace("model.", "model.language_model."): each for name, each in model.state_dict().items()}
    tensors = {name: each.bfloat16() for name, each in (own | _head(model).tensors()).items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return model


def _route_by_token(model):
    """Leaves no router near a tie, which BF16 could rightly decide the other way.

    The first channels of the residual rank the experts, in whole steps. The embedding alone writes them, and
    the routers read nothing else. A norm scales them all alike, so context changes only the experts' weights.
    """
    count, draws = model.config.num_experts, torch.Generator().manual_seed(0)
    embedding = model.model.embed_tokens.weight
    embedding[:, :count] = (torch.rand(len(embedding), count, generator=draws).argsort() - count / 2) / 2
    for name, weight in model.named_parameters():
        if name.endswith(_BRANCH_OUTPUTS):
            weight[..., :count, :] = 0
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[:count] = 0  # the norm adds one
        layer.mlp.gate.weight.zero_()[range(count), torch.randperm(count, generator=draws)] = 2


def _head(model):
    """A random one would hardly ever be right. This one reads the last token as the model's own head does."""
    head = OracleHead(model)
    projection = head.module.eh_proj.weight
    projection.mul_(0.5)[:, : len(projection)] = 4 * torch.eye(len(projection))
    head.module.post_norm.weight.copy_(model.model.norm.weight)
    return head
