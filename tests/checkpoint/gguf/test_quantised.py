"""A quantised file gives the weights that its blocks stand for, and keeps them quantised."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from rimuru.checkpoint.gguf import reader
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.shards import slice_spec, valid_sizes
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.plan.known import smaller_editions
from tests.support.gguf_files import Draft, convert
from tests.support.gguf_mixes import MIXED, WIDE, store_random
from tests.support.weights import read_all


def with_copy(draft, folder):
    """The file, and its F32 copy."""
    copy = Draft(draft.metadata, draft.tensors)
    return open_model(draft.write(folder / "m.gguf")), open_model(copy.write(folder / "copy.gguf"))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3_moe", MIXED),
        ("mixtral", {"gate_inp": "Q8_0", "down": "Q5_0", "": "IQ4_XS"}),
        ("granitemoe", MIXED),
        ("qwen3_5_moe", MIXED),
        ("qwen3_5_moe", {"": "Q8_0"}),
        ("qwen3_5_moe", {"exps": "IQ3_S", "": "MXFP4"}),
    ],
    ids=lambda value: value if isinstance(value, str) else value[""],
)
def test_every_rank_holds_the_values_of_its_blocks(tiny, tmp_path, monkeypatch, family, kinds):
    monkeypatch.setattr(reader, "PIECE_VALUES", 30_000)
    store_random(draft := convert(*tiny(family, **WIDE)), kinds)
    source, copy = with_copy(draft, tmp_path)
    assert valid_sizes(source.spec()) == valid_sizes(copy.spec()) == [1, 2, 4]
    for shard in Shard(0, 1), Shard(1, 2), Shard(2, 4):
        torch.testing.assert_close(read_all(source, shard), read_all(copy, shard), atol=0, rtol=0)
        planned = slice_spec(source.spec(), shard.size).dense_bytes("bfloat16")
        with closing(source.open(shard)) as weights:
            for name in source.spec().piece_formats:
                held = sum(part.nbytes for part in weights.dense_parts(name, "bfloat16"))
                # One key head to a rank leaves it half of each block of this matrix.
                may_be_plain = name.endswith("router") or (name.endswith("recurrent_out") and shard.size == 4)
                assert may_be_plain or held == pytest.approx(planned[name], rel=0.04), name


def test_the_weights_take_what_they_do_in_the_file(tiny, tmp_path):
    store_random(draft := convert(*tiny("qwen3_moe", **WIDE)), MIXED)
    spec = open_model(path := draft.write(tmp_path / "m.gguf")).spec()
    experts = spec.num_experts * sum(page.nbytes for page in spec.page_layouts(spec.dtype))
    assert [str(formats) for formats in spec.expert_formats] == ["Q4_K", "Q4_K and Q6_K"]
    assert experts + sum(spec.dense_bytes(spec.dtype).values()) == pytest.approx(
        Path(path).stat().st_size, rel=0.05
    )


def test_ranks_that_overlap_count_each_column_once(tiny, tmp_path):
    draft = convert(*tiny("gpt_oss", intermediate_size=96))
    draft.quantise("exps", "MXFP4")
    source = open_model(draft.write(tmp_path / "m.gguf"))
    whole, (first, second) = read_all(source), (read_all(source, Shard(rank, 2)) for rank in (0, 1))
    assert not second[0, 1, "down"][:, :32].any()
    assert torch.equal(
        torch.cat([first[0, 1, "down"], second[0, 1, "down"][:, 32:]], dim=1), whole[0, 1, "down"]
    )


def test_nvfp4_is_multiplied_by_its_scale_tensors(tiny, tmp_path):
    store_random(draft := convert(*tiny("qwen3_moe", **WIDE)), {"exps": "NVFP4", "attn_v": "NVFP4"})
    expected = Draft(draft.metadata, dict(draft.tensors))
    for number, name in enumerate(draft.blocks):
        shape = draft.tensors[name].shape[:-2] or (1,)
        scales = draft.tensors[name.replace("weight", "scale")] = (
            2 ** np.arange(*shape, dtype="f4") * 0.5**number
        )
        draft.tensors[name.replace("weight", "input_scale")] = np.ones(shape, "f4")
        expected.tensors[name] = draft.tensors[name] * scales.reshape(*draft.tensors[name].shape[:-2], 1, 1)
    source, copy = (
        open_model(draft.write(tmp_path / "m.gguf")),
        open_model(expected.write(tmp_path / "c.gguf")),
    )
    torch.testing.assert_close(read_all(source), read_all(copy), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_sixteen_bit_files_run_in_bfloat16(draft, tmp_path, kind):
    draft.quantise("", kind)
    source, copy = with_copy(draft, tmp_path)
    assert (source.spec().dtype, copy.spec().dtype) == ("bfloat16", "float32")
    for dtype in torch.bfloat16, torch.float16:
        torch.testing.assert_close(read_all(source, dtype=dtype), read_all(copy, dtype=dtype), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "int4"])
def test_its_experts_are_never_quantised_again(tiny, tmp_path, name):
    store_random(draft := convert(*tiny("qwen3_moe", **WIDE)), MIXED)
    source = open_model(draft.write(tmp_path / "m.gguf"))
    assert with_quantization(source, "gguf") is source
    with pytest.raises(StartupError, match="are quantised already"):
        with_quantization(source, name)


@pytest.mark.parametrize(
    ("kind", "width", "tags"),
    [("Q8_0", 256, "Q6_K Q4_K_M Q3_K_M Q2_K"), ("Q4_K", 256, "Q3_K_M Q2_K"), ("Q8_0", 96, "")],
)
def test_a_plan_suggests_smaller_tags(tiny, tmp_path, kind, width, tags):
    store_random(draft := convert(*tiny("qwen3_moe", **WIDE | {"moe_intermediate_size": width})), {"": kind})
    spec = open_model(path := draft.write(tmp_path / "m.gguf")).spec()
    names = [edition.model for edition in smaller_editions(path, spec, spec)]
    assert names == [f"ITS-GGUF-RELEASE:{tag}" for tag in tags.split()]


def test_types_that_cannot_be_read_are_named(tiny, tmp_path):
    draft = convert(*tiny("qwen3_moe", **WIDE))
    draft.quantise("1.ffn_up_exps", "Q8_0")
    with pytest.raises(
        StartupError, match=r"in F32 and 'blk\.1\.ffn_up_exps\.weight' in Q8_0, but they must"
    ):
        open_model(draft.write(tmp_path / "m.gguf"))
    draft.quantise("0.ffn_down_exps", "TQ2_0")
    with pytest.raises(StartupError, match=r"'blk\.0\.ffn_down_exps\.weight' is TQ2_0"):
        open_model(draft.write(tmp_path / "m.gguf"))
