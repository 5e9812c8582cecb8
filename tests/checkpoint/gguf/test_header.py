"""Damaged GGUF files stop the start with their name, and quickly."""

import struct
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.checkpoint.gguf.header import GgufFile, read_header
from rimuru.checkpoint.opening import open_model
from rimuru.errors import StartupError
from rimuru.quant.ggml import GGML_TYPES
from rimuru.text.tokenizer import Tokenizer
from tests.fuzzing.mutations import examples, spliced
from tests.support.gguf_files import Draft, convert
from tests.support.weights import read_all

WORDS = [
    struct.pack(code, value) for code in ("<I", "<Q") for value in (0, 1, 2, 8, 9, 12, 1 << 20, (1 << 32) - 1)
]
WORDS += [b"", b"\xff" * 8, b"\xff", b"a"]


def parse(data, size=None):
    return read_header(GgufFile(Path("m.gguf"), size or len(data), lambda start, n: data[start : start + n]))


def text(value):
    return struct.pack("<Q", len(value)) + value


def opening(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def test_the_types_are_the_gguf_packages():
    theirs = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert len(shared := theirs.keys() & GGML_TYPES.keys()) > 30
    assert all(GGML_TYPES[number] == theirs[number] for number in shared)


def test_a_header_reads_as_it_was_written(tmp_path):
    metadata = {"a": 0.7, "b": -3, "c": True, "d": "é" * 300_000, "e": ["x", "", "y"], "f": [0.5, 2.0]}
    values = np.arange(64 * 6, dtype="f4").reshape(2, 3, 64)
    draft = Draft(metadata, {"plain": values, "blocks.weight": values})
    draft.quantise("blocks", "Q8_0")
    header = parse(data := Path(draft.write(tmp_path / "m.gguf")).read_bytes())
    assert header.metadata == metadata | {"general.architecture": "none"}
    for tensor, stored in zip(
        header.tensors.values(), (values, draft.blocks["blocks.weight"][1]), strict=True
    ):
        assert (tensor.shape, data[tensor.start : tensor.end]) == ((2, 3, 64), stored.tobytes())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is truncated"),
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (opening(version=1), "has version 1"),
        (opening(version=3 << 24), "is big-endian"),
        (opening(tensors=1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (opening(keys=1 << 20), "claims 1,048,576 keys"),
        (opening(keys=1) + struct.pack("<Q", 1 << 62), "claims a header over the limit"),
        (opening(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40), "claims .* items in 'k'"),
        (
            opening(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1),
            "gives 'k' a value of the unknown type 9",
        ),
        (opening(keys=2) + 2 * (text(b"k") + struct.pack("<II", 4, 1)), "has the key 'k' twice"),
        (opening(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "gives general.alignment"),
        (opening(1) + entry(shape=(1,) * 5), "claims 5 dimensions for 't'"),
        (opening(1) + entry(kind=139), "stores 't' in type number 139"),
        (opening(1) + entry(kind=12), "gives 't' rows of 32, which Q4_K cannot have"),
        (opening(1) + entry() + bytes(100), "is truncated: it has 157 of 192 bytes"),
        (opening(2) + entry() + entry(b"u", offset=64), "gives the same bytes to 't' and 'u'"),
        (opening(2) + entry() + entry(offset=128) + bytes(300), "has the tensor 't' twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(StartupError, match=rf"^m\.gguf {message}"):
        parse(data)


def test_a_file_that_is_cut_anywhere_is_truncated(draft, tmp_path):
    data = Path(draft.write(tmp_path / "m.gguf")).read_bytes()
    for size in (*range(0, 9000, 97), len(data) - 1):
        with pytest.raises(StartupError, match=r"m\.gguf is truncated"):
            parse(data[:size])


def test_a_file_that_shrinks_while_it_loads(draft, tmp_path):
    source = open_model(path := draft.write(tmp_path / "m.gguf"))
    Path(path).write_bytes(Path(path).read_bytes()[:20_000])
    with pytest.raises(StartupError, match=r"m\.gguf was truncated while"):
        read_all(source)


@pytest.fixture(scope="module")
def drafts(tiny):
    return [convert(*tiny(family)) for family in ("qwen3_5_moe", "granitemoehybrid", "gpt_oss", "llama")]


def use(path):
    with suppress(StartupError):
        source = open_model(path)
        Tokenizer(source.tokenizer_folder())
        source.open().close()


@examples(150)
@given(st.data())
def test_any_bytes_in_a_header_load_or_are_refused(drafts, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "whole.gguf"
    whole = path.read_bytes() if path.exists() else Path(drafts[0].write(path)).read_bytes()
    end = min(tensor.start for tensor in parse(whole).tensors.values())
    start = data.draw(st.integers(0, end))
    word = data.draw(st.sampled_from(WORDS))
    overwritten = st.just(whole[:start] + word + whole[start + len(word) : end])
    path = path.with_name("spliced.gguf")
    path.write_bytes(data.draw(overwritten | spliced(whole[:end], WORDS)) + whole[end:])
    use(str(path))


@examples(120)
@given(st.data())
def test_any_values_in_a_header_load_or_are_refused(drafts, tmp_path_factory, data):
    draft = data.draw(st.sampled_from(drafts))
    metadata, tensors = dict(draft.metadata), dict(draft.tensors)
    prefix = metadata["general.architecture"]
    absent = ["split.count", "general.type", "tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_ids"]
    absent += [
        f"{prefix}.{key}" for key in ("nextn_predict_layers", "rope.scaling.type", "rope.dimension_count")
    ]
    odd = st.sampled_from(
        [0, 1, 2, 3, -1, 1 << 40, 0.5, float("nan"), True, "llama", "x", [0], [1, 2], ["a"]]
    )
    for key in data.draw(st.lists(st.sampled_from([*list(metadata)[1:], *absent]), max_size=2)):
        metadata[key] = data.draw(odd)
        if data.draw(st.integers(0, 3)) == 0:
            del metadata[key]
    for name in data.draw(st.lists(st.sampled_from(list(tensors)), max_size=1)):
        tensors[name] = np.ones(
            data.draw(st.sampled_from([(1,), (0, 64), (64, 1), (8,), (2, 2, 2, 2)])), "f4"
        )
    use(Draft(metadata, tensors).write(tmp_path_factory.getbasetemp() / "mutated.gguf"))
