"""Stand-ins that benchmarks/write_standin has put on disk load, and go on as they do in memory."""

import pytest
import torch

from benchmarks.write_standin.__main__ import main
from rimuru import LLM, SamplingParams
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.standin import source, specs
from rimuru.checkpoint.standin.source import StandIn
from rimuru.models.registry import read_spec
from tests.support import llama_cpp
from tests.support.weights import read_all

_SMALL = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 2, "num_local_experts": 8}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}


@pytest.fixture(autouse=True)
def small_gpt_oss(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(specs.CONFIGS, "small-oss", config := specs.CONFIGS["gpt-oss-20b"] | _SMALL)
    monkeypatch.setitem(source.SPECS, "small-oss", read_spec(config))


@pytest.mark.parametrize("target", ["m.gguf", "folder"])
def test_plain_weights_are_the_stand_ins_own(tmp_path, target):
    main(["standin:tiny-hybrid", path := str(tmp_path / target)])
    ours, theirs = (read_all(each) for each in (open_model(path), StandIn("standin:tiny-hybrid")))
    for name in "embedding", "head":
        ours[name], pieces = ours[name].tensor_split([len(theirs[name])])
        assert not pieces.any()
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.01)  # BF16 holds the embedding and the decays
    assert torch.equal(ours[3, 15, "down"], theirs[3, 15, "down"])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, target) for name in ("tiny-int4:2", "small-oss") for target in ("m.gguf", "folder")),
        ("tiny-q4_k_m", "m.gguf"),
        *(("tiny-hybrid-nvfp4", target) for target in ("m.gguf", "folder")),
    ],
)
def test_a_quantised_one_counts_on(tmp_path, name, target):
    main([f"standin:{name}", str(tmp_path / target)])
    assert all(formats.quantised for formats in open_model(str(tmp_path / target)).spec().expert_formats)
    last = StandIn(f"standin:{name}").spec().vocab_size - 1
    with LLM(tmp_path / target, pool_memory="32MiB", max_model_len=64) as llm:
        (reply,) = llm.generate(f"t97 t{last - 1}", SamplingParams(temperature=0, max_tokens=3))
    assert reply.outputs[0].text.split() == [f"t{last}", "t0", "t1"]


@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-q4_k_m", "small-oss"])
def test_llama_cpp_counts_on_too(tmp_path, name):
    main([f"standin:{name}", str(path := tmp_path / "m.gguf")])
    tokens, logits = llama_cpp.last_logits(path, "t97 t98 t99")
    assert (tokens, logits.argmax()) == ([97, 98, 99], 100)
