"""A tiny vision tower as llama.cpp's converter would store it, in an mmproj file."""

import re

import gguf

from rimuru.checkpoint.opening import open_model
from tests.support.gguf_files import Draft
from tests.support.seeing import tower_weights


def projector(seer):
    """With the names that the gguf package gives transformers' tensors, and the converter's own changes."""
    tower, tensors = open_model(str(seer.folder)).spec().tower, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.depth)
    merger = {"linear_fc1": "mm.0", "linear_fc2": "mm.2", "norm": "v.post_ln"}
    for name, values in tower_weights(seer.oracle).items():
        name = name.replace("model.visual", "visual").replace(
            "model.vision_tower.encoder", "vision_model.model"
        )
        name = name.replace(".linear.weight", ".weight").replace("_table", "_table.weight")
        if name.endswith("patch_embed.proj.weight"):
            tensors |= {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
        elif name.endswith("input_proj.weight"):
            tensors["v.patch_embd.weight"] = values.view(-1, 4, 4, 3).permute(0, 3, 1, 2)
        elif found := re.fullmatch(r"visual\.merger\.(\w+)(\.\w+)", name):
            tensors[merger[found[1]] + found[2]] = values
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    keys = {
        "projector_type": "gemma4v" if seer.is_gemma else "qwen3vl_merger",
        "projection_dim": tower.out_width,
        "patch_size": tower.patch_size,
        "embedding_length": tower.width,
        "feed_forward_length": tower.mlp_width,
        "block_count": tower.depth,
        "attention.head_count": tower.heads,
        "image_mean": list(seer.processor.image_mean),
        "image_std": list(seer.processor.image_std),
    }
    metadata = {"general.architecture": "clip"} | {f"clip.vision.{key}": value for key, value in keys.items()}
    return Draft(metadata, {name: values.contiguous().numpy() for name, values in tensors.items()})
