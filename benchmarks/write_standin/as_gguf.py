"""A stand-in as llama.cpp's converter and quantiser would store it."""

import math
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import torch
from tqdm import tqdm

from benchmarks.write_standin.values import dense_values, deviation, expert_values
from rimuru.blocks.attention import AttentionBlock
from rimuru.blocks.recurrent import RecurrentBlock
from rimuru.checkpoint.gguf.architectures import ARCHITECTURES, KEYS, YARN_KEYS
from rimuru.checkpoint.gguf.layout import GgufLayout
from rimuru.checkpoint.standin.source import CHAT_TEMPLATE, word
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp8
from tests.support.ggml_blocks import TYPES, random_blocks

_TYPES = {format: name for name, format in GGML_FORMATS.items()}
_TYPES |= {Int4(128): "Q4_0", Int8(): "Q8_0", Fp8(): "Q8_0"}
_LATE_NORM = ("qwen35moe", "gpt-oss")
_POOL_BLOCKS = 1 << 16
_PIECES = 384  # ids after the words, with rows of zeros. Kernels want the rows to stay a multiple of 128


def write_gguf(source, weights, path):
    spec = replace(source.spec(), vocab_size=source.spec().vocab_size + _PIECES)
    name, architecture = next(pair for pair in ARCHITECTURES.items() if pair[1].family == spec.family)
    norms = [f"blk.{layer}.post_attention_norm.weight" for layer in range(spec.num_layers)]
    layout = GgufLayout(spec, architecture, dict.fromkeys(norms * (name in _LATE_NORM)))
    writer = gguf.GGUFWriter(path, name)
    metadata = {f"{name}.{key}": value for key, value in _settings(source, architecture).items()}
    for key, value in (metadata | _vocabulary(source.spec().vocab_size)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    groups = {part: _tensors(layout, part) for part in (*spec.weights, *spec.expert_layers)}
    for tensor, (shape, kind) in (item for group in groups.values() for item in group.items()):
        values, size = gguf.GGML_QUANT_SIZES[number := gguf.GGMLQuantizationType[kind]]
        writer.add_tensor_info(tensor, shape, np.float32, math.prod(shape) // values * size, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for part, group in tqdm(groups.items(), "Writing"):
        for data in _contents(source.spec(), layout, weights, part, group):
            writer.write_tensor_data(data)
    writer.close()


def _tensors(layout, part):
    """Of a dense weight, or of a layer's experts: the shape and type of each tensor, by name."""
    spec = layout.spec
    if isinstance(part, str):
        selections, is_matrix = layout.dense(part), spec.weights[part].role in ("projection", "matrix")
        plain = "BF16" if is_matrix and not part.endswith("router") else "F32"
        kinds = [
            _TYPES.get(format, plain) for format in spec.piece_formats.get(part, [None] * len(selections))
        ]
    else:
        gate_up, down = (_TYPES.get(format, "BF16") for format in spec.moe_blocks[part].formats)
        selections = [each for matrix in layout.expert(part, 0) for each in matrix]
        kinds = [gate_up, gate_up, down, "F32", "F32", "F32"]
    shapes = (tuple(length for length in each.shape if length > 1) for each in selections)
    return {each.tensor: (shape, kind) for each, shape, kind in zip(selections, shapes, kinds, strict=False)}


def _contents(spec, layout, weights, part, group):
    real = {
        name: torch.empty(shape, dtype=torch.float32 if kind == "F32" else torch.bfloat16)
        for name, (shape, kind) in group.items()
        if kind not in TYPES
    }

    def place(selections, values):
        runs = values.view(len(values), -1).split([len(each.rows) for each in selections])
        for each, run in zip(selections, runs, strict=True):
            if (tensor := real.get(each.tensor)) is not None:
                tensor.view(-1, each.row_length)[each.rows] = run[:, each.columns.argsort()].to(tensor.dtype)

    if real and isinstance(part, str):
        values = dense_values(spec, weights, part)
        values = _with_pieces(values) if part in ("embedding", "head") else values
        place(layout.dense(part), -values.exp() if part.endswith("decay_log") else values)
    elif real:
        for expert in range(spec.num_experts):
            for pair in zip(
                layout.expert(part, expert), expert_values(spec, weights, part, expert), strict=True
            ):
                place(*pair)
    for name, (shape, kind) in group.items():
        if name in real:
            yield real[name].view(torch.uint8).numpy()
        elif part == "head":
            yield _with_pieces(*weights.head_blocks()).numpy()
        else:
            count = math.prod(shape) // TYPES[kind].block_values
            first = np.random.default_rng([*name.encode()]).integers(_POOL_BLOCKS)
            yield _drawn(kind, deviation(name), count + _POOL_BLOCKS)[first : first + count]


def _with_pieces(*rows):
    return torch.cat([*rows, rows[0].new_zeros(_PIECES, rows[0].shape[1])])


@cache
def _drawn(kind, wanted, count):
    """Tensors of one size are windows on the same blocks, so that writing waits for the disk alone."""
    return _pool(kind, wanted).take(np.random.default_rng(count).integers(_POOL_BLOCKS, size=count), axis=0)


@cache
def _pool(kind, wanted):
    """Blocks whose weights have about that deviation."""

    def blocks(size):
        return random_blocks(kind, _POOL_BLOCKS, TYPES[kind].block_values, size).numpy()

    if kind == "MXFP4":
        (pool := blocks(1.0))[:, 0] = 127 + round(math.log2(wanted / 3))
        return pool
    if kind == "NVFP4":
        (pool := blocks(1.0))[:, :4] = 1  # the least scale, 2 ** -9, which may be more than is wanted
        return pool
    return blocks(wanted / gguf.quants.dequantize(blocks(1.0)[:256], gguf.GGMLQuantizationType[kind]).std())


def _settings(source, architecture):
    spec, config = source.spec(), source.config()
    attention = next(block for _, block in spec.blocks() if isinstance(block, AttentionBlock))
    own = {name: config[key] for key, name in (KEYS | architecture.keys).items() if key in config} | {
        "block_count": spec.num_layers,
        "feed_forward_length": config["intermediate_size"],
        "expert_count": spec.num_experts,
        "expert_feed_forward_length": spec.expert_width,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "rope.dimension_count": attention.rope.rotated,
    }
    if shared := spec.moe_blocks[0].shared:
        own["expert_shared_feed_forward_length"] = shared.width
    if yarn := attention.rope.scaling:
        given = yarn.factor, yarn.original_positions
        own |= {"rope.scaling.type": "yarn", **dict(zip(YARN_KEYS.values(), given, strict=False))}
    if isinstance(recurrent := spec.layers[0][0], RecurrentBlock):
        own["ssm.inner_size"] = recurrent.value_heads * recurrent.value_size
        own["rope.dimension_sections"] = [attention.rope.rotated // 2, 0, 0, 0]
    return own


def _vocabulary(words):
    """SentencePiece builds each word digit by digit, from pieces that no prompt of ids or reply has."""
    pieces = {"<unk>": 2, "</s>": 3, **dict.fromkeys((*"▁t0123456789", "▁t"), 1)}
    pieces |= {f"<0x{byte:02X}>": 6 for byte in range(256)}
    pieces |= {f"[PAD{number}]": 5 for number in range(len(pieces), _PIECES)}
    own = {
        "model": "llama",
        "tokens": [*(f"▁{word(token)}" for token in range(words)), *pieces],
        "token_type": [*[1] * words, *pieces.values()],
        "scores": [-float(token) for token in range(words + _PIECES)],
        "unknown_token_id": words,
        "bos_token_id": words + 1,
        "eos_token_id": words + 1,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {
        "tokenizer.chat_template": CHAT_TEMPLATE
    }
