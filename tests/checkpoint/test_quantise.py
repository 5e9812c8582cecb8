"""Quantising while loading."""

import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rimuru.checkpoint import rounding
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import with_quantization
from rimuru.errors import StartupError
from rimuru.quant.codecs import ROUNDINGS
from rimuru.quant.codecs.integer import Int4
from tests.support.weights import read_all

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"


def half_step(weight, name):
    """The most that rounding to the nearest code can change each value by."""
    largest = weight.abs().amax(1, keepdim=True)
    if name == "int8":
        return largest / 254
    if name == "fp8":
        return torch.maximum(weight.abs() / 16, largest / 448 / 1024)
    spans = [group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0) for group in weight.split(32, dim=1)]
    return torch.stack(spans, 1).repeat_interleave(32, 1)[:, : weight.shape[1]] / 30


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_experts_are_rounded_to_the_nearest_code_and_nothing_else_changes(saved, monkeypatch, name, family):
    monkeypatch.setattr(rounding, "_PIECE_VALUES", 900)
    source = Checkpoint(saved(family).path)
    plain, found = read_all(source), read_all(pickle.loads(pickle.dumps(with_quantization(source, name))))
    for key, weight in plain.items():
        if isinstance(key, tuple) and weight.dim() == 2:
            assert 0.9 < ((found[key] - weight).abs() / half_step(weight, name)).max() < 1.001
        else:
            assert torch.equal(found[key], weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rows_that_are_zero_tiny_or_of_one_sign(saved, name, dtype):
    checkpoint = saved()
    tensors = checkpoint.tensors()
    rows = torch.tensor([0, 1e-7, 1e-5, 3, -3, 6e4])[:, None] * torch.linspace(0.5, 1, 64)
    tensors[EXPERT][:6] = rows
    checkpoint.store(tensors)
    found = read_all(with_quantization(Checkpoint(checkpoint.path), name), dtype=dtype)[2, 5, "gate_up"]
    torch.testing.assert_close(found[48:54].float(), rows, rtol=0.08, atol=2.5e-6)
    assert not found[48].any()


@pytest.mark.parametrize("room", [0, 2])
def test_threads_share_a_bounded_number_of_plain_experts(saved, monkeypatch, room):
    source = Checkpoint(saved().path)
    expected = read_all(with_quantization(source, "int8"))
    monkeypatch.setattr(rounding, "_MOST_PLAIN_BYTES", room * source.spec().page_layouts("float32")[0].nbytes)
    with mock.patch.object(rounding.Matrix, "empty", wraps=rounding.Matrix.empty) as empty:
        torch.testing.assert_close(read_all(with_quantization(source, "int8")), expected, rtol=0, atol=0)
    assert 0 < empty.call_count <= 2 * max(room, 1)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_value_that_is_not_finite_is_refused(saved, name, value):
    checkpoint = saved()
    tensors = checkpoint.tensors()
    tensors[EXPERT][7, 9] = value
    checkpoint.store(tensors)
    with pytest.raises(StartupError, match=r"expert 5 of layer 2 .* not finite"):
        read_all(with_quantization(Checkpoint(checkpoint.path), name))


@pytest.mark.parametrize(
    ("hidden", "width", "group"), [(2048, 768, 128), (2880, 2880, 64), (2048, 96, 32), (64, 48, 32)]
)
def test_int4_takes_the_largest_group_that_the_widths_allow(saved, hidden, width, group):
    source = Checkpoint(saved().path, overrides={"hidden_size": hidden, "moe_intermediate_size": width})
    assert with_quantization(source, "int4").spec().expert_formats[-1].down == Int4(group, zeros=True)


@pytest.mark.parametrize("name", ["gptq", "bitsandbytes", "int3", ""])
def test_another_name_is_refused_with_the_choices(saved, name):
    with pytest.raises(StartupError, match=f"'{name}', but .* unquantised: give one of int8, fp8, int4"):
        with_quantization(Checkpoint(saved().path), name)


def test_the_spec_needs_no_torch(saved):
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from rimuru.checkpoint.checkpoint import Checkpoint\n"
        "from rimuru.checkpoint.quantise import with_quantization\n"
        "print(with_quantization(Checkpoint(sys.argv[1]), 'int8').spec().expert_formats[-1].down)"
    )
    result = subprocess.run([sys.executable, "-c", program, saved().path], capture_output=True, text=True)
    assert result.stdout == "int8\n", result.stderr
