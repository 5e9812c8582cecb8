"""Tiny GGUF models that are wide enough for K-quants, in a mix of types."""

import gguf

from tests.support.engines import full_logprobs, harsh_engine, random_prompts, run
from tests.support.ggml_blocks import TYPES, random_blocks
from tests.support.gguf_files import Draft

PROMPTS, REPLIES = random_prompts([3, 40]), [full_logprobs(5), full_logprobs(3)]
LIMITS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 64}
WIDE = {"hidden_size": 256, "num_hidden_layers": 2, "head_dim": 64, "num_key_value_heads": 4}
WIDE |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256)
WIDE |= {"num_attention_heads": 4, "num_local_experts": 2, "num_experts": 2}
WIDE |= {"linear_value_head_dim": 128, "linear_num_value_heads": 8, "linear_num_key_heads": 4}
MIXED = {
    "attn_v": "Q6_K",
    "attn_k": "Q8_0",
    "1.ffn_down": "Q6_K",
    "output": "Q5_K",
    "gate_inp": None,
    "": "Q4_K",
}


def store_random(draft, kinds):
    """A matrix takes the type of the first key that is in its name."""
    for seed, (name, values) in enumerate(draft.tensors.items()):
        kind = next((kind for part, kind in kinds.items() if part in name), None)
        if (
            kind
            and values.ndim > 1
            and values.shape[-1] % TYPES[kind].block_values == 0
            and "bias" not in name
        ):
            blocks = random_blocks(
                kind, values.size // values.shape[-1], values.shape[-1], 1e-4, seed
            ).numpy()
            draft.store(name, gguf.GGMLQuantizationType[kind], blocks.reshape(*values.shape[:-1], -1))


def mixed_file(draft, folder):
    """Gives its path, and the replies of its F32 copy on the CPU."""
    store_random(draft, MIXED)
    copy = Draft(draft.metadata, draft.tensors).write(folder / "copy.gguf")
    with harsh_engine(copy, restless=False, device="cpu", pool_memory=64 << 20, **LIMITS) as engine:
        return draft.write(folder / "m.gguf"), run(engine, PROMPTS, REPLIES)
