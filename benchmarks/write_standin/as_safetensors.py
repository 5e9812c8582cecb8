"""A stand-in as transformers would save it, with a file for each layer."""

import json
import shutil
from itertools import groupby

import torch
from safetensors.torch import save_file
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.write_standin import modelopt
from benchmarks.write_standin.values import dense_values, deviation, expert_values
from rimuru.checkpoint.file_names import CONFIG, INDEX
from rimuru.quant.codecs.blocks import Nvfp4
from rimuru.quant.codecs.integer import Integer
from rimuru.quant.codecs.minifloat import Fp4
from rimuru.quant.formats import PLAIN


def write_safetensors(source, weights, folder):
    spec, config = source.spec(), source.config()
    format, *others = {format for own in spec.expert_formats for format in own}
    if others or (format.quantised and not isinstance(format, Integer | Fp4 | Nvfp4)):
        raise SystemExit(f"{source.name} is in types that only GGUF has: give a name that ends in .gguf")
    config["model_type"] += "_text" * (spec.family == "qwen3_5_moe")
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    if isinstance(format, Integer):
        config["quantization_config"] = _compressed_tensors(format)
    if isinstance(format, Nvfp4):
        config["quantization_config"] = modelopt.settings(spec)
    shutil.copytree(source.tokenizer_folder(), folder)
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    files = {}
    groups = [
        (prefix, [*names]) for prefix, names in groupby(spec.weights, lambda name: name.rpartition(".")[0])
    ]
    for number, (prefix, names) in enumerate(tqdm(groups, "Writing")):
        tensors = _dense(spec, weights, names)
        if number - 1 in spec.moe_blocks:
            tensors |= _experts(spec, weights, number - 1, format)
        start = f"model.{prefix}." if prefix else "model."
        tensors = {
            name if name.startswith("lm_head") else start + name: each for name, each in tensors.items()
        }
        save_file(tensors, folder / (file := f"model-{number + 1:05}-of-{len(groups):05}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _dense(spec, weights, names):
    tensors, generator = {}, torch.Generator().manual_seed(list(spec.weights).index(names[0]))
    for name in names:
        weight, values = spec.weights[name], dense_values(spec, weights, name)
        formats = spec.piece_formats.get(name, [PLAIN] * len(weight.pieces))
        if weight.role == "gain" and spec.norms_add_one:
            values = values - 1
        for piece, run in zip(
            weight.pieces, values.split([each.rows.length for each in weight.pieces]), strict=True
        ):
            if piece.name not in tensors:
                tensors[piece.name] = torch.empty(piece.stored_shape, dtype=getattr(torch, spec.dtype))
            heights = [each.length // piece.groups for each in piece.runs]
            target = tensors[piece.name].view(piece.groups, sum(heights), -1).split(heights, dim=1)[piece.run]
            target.copy_(run.view(target.shape))
        for tensor, format in dict(zip((each.name for each in weight.pieces), formats, strict=True)).items():
            if name == "head" and format.quantised:
                tensors |= modelopt.head(tensor, torch.cat([*weights.head_blocks()]))
            elif format.quantised:
                tensors |= modelopt.random_matrix(tensor, tensors[tensor].shape, format, generator)
    return tensors


def _experts(spec, weights, layer, format):
    block, tensors = spec.moe_blocks[layer], {}
    form, names = block.stored_as[0]
    generator = torch.Generator().manual_seed(layer)

    def codes(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator)

    if form == "interleaved":  # gpt-oss, in MXFP4
        shapes = (2 * block.width, spec.hidden_size), (spec.hidden_size, block.width)
        for name, (rows, columns) in zip((*names.gate_up, names.down), shapes, strict=True):
            grid, size = (block.experts, rows, columns // format.group), torch.tensor(deviation(name))
            tensors[f"{name}_blocks"] = codes(*grid, format.group // 2)
            tensors[f"{name}_scales"] = torch.full(grid, 126 + int(size.log2()), dtype=torch.uint8)
            tensors[f"{name}_bias"] = (torch.randn(grid[:2], generator=generator) * size).bfloat16()
        return tensors
    for expert in range(block.experts):
        gate_up, down = expert_values(spec, weights, layer, expert)
        for name, values in zip((*names.gate_up, names.down), (*gate_up.chunk(2), down), strict=True):
            name, (rows, columns) = name.format(expert), values.shape
            if not format.quantised:
                tensors[name] = values.clone()
                continue
            if isinstance(format, Nvfp4):
                tensors |= modelopt.random_matrix(name, values.shape, format, generator)
                continue
            groups, scale = -(-columns // (format.group or columns)), deviation(name) / 2 ** (format.bits - 2)
            tensors[f"{name}_packed"] = codes(rows, columns * format.bits // 8).view(torch.int32)
            tensors[f"{name}_scale"] = torch.full((rows, groups), scale, dtype=values.dtype)
            tensors[f"{name}_shape"] = torch.tensor([rows, columns])
    return tensors


def _compressed_tensors(format):
    grouping = {"strategy": "group", "group_size": format.group} if format.group else {"strategy": "channel"}
    weights = {"type": "int", "num_bits": format.bits, "symmetric": True} | grouping
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": weights}},
        "ignore": [r"re:(?!.*\.experts).*"],
    }
