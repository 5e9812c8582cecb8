"""Engines with packed experts against the same engines with plain ones. With a GPU these run on it."""

import json
import logging
import math
import shutil
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.standin.source import StandIn
from rimuru.cli.main import main
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.engine import Engine
from rimuru.engine.runner import loading
from rimuru.engine.sizing import reserve
from rimuru.engine.sizing.machine import MachineMemory
from rimuru.errors import SleepError, StartupError
from rimuru.kernels import native
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.native.packing import pack
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.pool.storage import Pool
from rimuru.quant.codecs import PACKING
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB, MIB
from tests.support import engines
from tests.support.engines import full_logprobs, harsh_engine, logprob_table, random_prompts, run
from tests.support.lanes import LANES, needs_native
from tests.support.ranks import group_of

pytestmark = needs_native

PROMPTS, REPLIES = random_prompts([3, 41, 17]), [full_logprobs(count) for count in (9, 4, 6)]
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 64, "pool_memory": 8 * MIB}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WILD = "model.layers.{}.mlp.experts.{}.down_proj.weight"


@pytest.fixture
def folder(tiny):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_hidden_layers": 3}
    return tiny("qwen3_moe", dtype="bfloat16", **sizes)[0]


def make_wild(folder, expert, layer=1):
    """Half of one matrix's columns die, but only among those of the second of two ranks."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors[WILD.format(layer, expert)][:, 128::2] *= 1e-30
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


def formats(engine):
    return [str(page.formats) for page in engine._runner.cache.layout.pages]


def table(replies):
    return torch.cat([logprob_table(events) for events in replies])


def plain_replies(folder, **settings):
    with harsh_engine(folder, **LIMITS | settings) as engine:
        return run(engine, PROMPTS, REPLIES)


def assert_alike(found, expected):
    """A GPU sums in another order, and a rounding that flips may change a route or a token."""
    if not torch.cuda.is_available():
        assert torch.equal(table(found), table(expected))
    assert (table(found) - table(expected)).abs().amax(-1).median() < 0.05


@pytest.mark.parametrize("lane", LANES)
def test_packed_experts_give_the_plain_ones_logits_in_every_lane(folder, even_split, lane):
    with harsh_engine(folder, expert_packing="on", **LIMITS, **LANES[lane]) as engine:
        found, stats = run(engine, PROMPTS, REPLIES), engine.stats()
        assert formats(engine) == ["bf12"] * 3
    assert stats.expert_uses[lane] > 0
    assert stats.expert_bytes < 0.8 * 3 * 128 * 256 * 2
    assert_alike(found, plain_replies(folder, **LANES[lane]))


@pytest.mark.parametrize("expert", [0, 7], ids=["permanent", "in the store"])
def test_a_layer_with_too_many_outliers_stays_plain(folder, tmp_path, caplog, expert):
    wild, settings = make_wild(shutil.copytree(folder, tmp_path / "m"), expert), {"expert_offload_limit": 18}
    with (
        caplog.at_level(logging.INFO),
        harsh_engine(wild, expert_packing="on", **LIMITS, **settings) as engine,
    ):
        assert formats(engine) == ["bf12", "plain", "bf12"]
        assert (8 + expert in engine._runner.cache.store.permanent) == (expert == 0)
        found = run(engine, PROMPTS, REPLIES)
    assert "outliers to pack layers [1]" in caplog.text and "2 of 3 layers packed" in caplog.text
    assert_alike(found, plain_replies(wild, **settings))


def test_a_wild_first_layer_ends_the_reading_and_hides_no_later_one(folder, tmp_path, caplog, monkeypatch):
    wild = make_wild(make_wild(shutil.copytree(folder, tmp_path / "m"), 3, layer=0), 3, layer=2)
    monkeypatch.setattr(loading, "MAX_READERS", 1)
    with caplog.at_level(logging.INFO), harsh_engine(wild, expert_packing="on", **LIMITS) as engine:
        assert formats(engine) == ["plain", "bf12", "plain"]
        found = run(engine, PROMPTS, REPLIES)
    assert "layers [0]" in caplog.text and "layers [2]" in caplog.text
    assert_alike(found, plain_replies(wild))


@pytest.mark.real_model
def test_granite_packs_whole_and_keeps_its_logits():
    found, prompt = {}, [1318, 18926, 432, 45600, 438]
    settings = LIMITS | {"pool_memory": 256 * MIB, "device": "cpu"}
    for packing in ("on", "off"):
        with closing(Engine(Checkpoint(GRANITE), EngineConfig(expert_packing=packing, **settings))) as engine:
            found[packing] = table(run(engine, [prompt], full_logprobs(2)))
            assert set(formats(engine)) == {"bf12" if packing == "on" else "plain"}
        del engine
    assert torch.equal(found["on"], found["off"])


def test_a_pool_too_small_for_two_classes_keeps_every_layer_plain(folder, tmp_path):
    wild = make_wild(shutil.copytree(folder, tmp_path / "m"), 3)
    size = engines.pool_memory(wild, 64)
    with harsh_engine(wild, expert_packing="on", **LIMITS | {"pool_memory": size}) as engine:
        assert formats(engine) == ["plain"] * 3


def test_ranks_agree_on_a_layer_that_is_wild_for_one_alone(folder, tmp_path):
    wild, found = make_wild(shutil.copytree(folder, tmp_path / "m"), 3), {}
    with group_of(2) as group:
        for packing in ("on", "off"):
            with group.engine(wild, expert_packing=packing, **LIMITS) as engine:
                found[packing] = run(engine, PROMPTS, REPLIES)
                assert formats(engine) == (["bf12", "plain", "bf12"] if packing == "on" else ["plain"] * 3)
    assert_alike(found["on"], found["off"])


def test_waking_packs_again_what_it_reads_and_notices_other_files(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "PoisonedPool", Pool)  # checksums count on padding that starts as zeros
    own, settings = shutil.copytree(folder, tmp_path / "m"), {"expert_offload_limit": 12}
    with harsh_engine(
        own, False, expert_packing="on", enable_sleep_mode=True, **LIMITS, **settings
    ) as engine:
        engine._sleep._most_ram = math.inf
        engine.sleep(2, lambda events: None)
        engine.wake_up()
        found = run(engine, PROMPTS, REPLIES)
        engine.sleep(2, lambda events: None)
        make_wild(own, 0)
        with pytest.raises(SleepError, match="layer 1 have changed"):
            engine.wake_up()
    assert_alike(found, plain_replies(folder, restless=False, **settings))


def test_without_the_cpp_kernel_asking_for_packing_fails_early(folder, monkeypatch):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "it was not built")
    with (
        pytest.raises(StartupError, match="is on, but it was not built"),
        harsh_engine(folder, expert_packing="on"),
    ):
        pass


def planned(name="qwen3-30b-a3b", card=True, **settings):
    return fit(StandIn(f"standin:{name}").spec(), EngineConfig(**settings), Machine().card if card else None)


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({"device_memory": 32 * GIB}, "bf12"),
        ({"device_memory": 32 * GIB, "expert_packing": "off"}, "plain"),
        ({"device_memory": 32 * GIB, "dtype": "float16"}, "plain"),
        ({"device_memory": 32 * GIB, "tensor_parallel_size": 4}, "plain"),
        ({"device_memory": 12 * GIB, "tensor_parallel_size": 4}, "bf12 and plain"),
        ({"device_memory": 50 * GIB, "memory_policy": "resident"}, "bf12"),
        ({"memory_policy": "fixed", "resident_experts": 3000}, "bf12"),
        ({"pool_memory": 54 * GIB}, "bf12"),
        ({"pool_memory": 55 * GIB}, "plain"),
        ({}, "plain"),
        ({"expert_packing": "on"}, "bf12"),
        ({"card": False}, "plain"),
        ({"device_memory": 8 * GIB, "host_memory": 52 * GIB}, "bf12"),  # plain, they would need the disk
        ({"device_memory": 8 * GIB, "host_memory": 32 * GIB}, "plain"),
    ],
    ids=str,
)
def test_the_default_packs_where_the_plain_experts_do_not_all_fit_on_the_gpu(settings, format):
    assert {str(each) for each in planned(**settings).spec.expert_formats} == {format}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3-30b-a3b-int8", {}, r"quantised \(int8\)"),
        ("qwen3-30b-a3b", {"dtype": "float16"}, "only bfloat16"),
        ("qwen3-30b-a3b", {"expert_host_memory": 8 * GIB}, "on the disk"),
    ],
)
def test_packing_that_cannot_be_had_is_refused_with_its_cause(name, settings, cause):
    with pytest.raises(StartupError, match=f"--expert-packing is on, but .*{cause}.*leave the flag out"):
        planned(name, expert_packing="on", **settings)


@pytest.mark.parametrize(("pinnable", "format", "uses_disk"), [(50, "bf12", False), (16, "plain", True)])
def test_packing_is_decided_again_once_cuda_refuses_to_pin(monkeypatch, pinnable, format, uses_disk):
    def take(spec, machine, plan, *_):
        return machine.pinnable and (spec, plan)

    machine = MachineMemory(ram=128 * GIB, free=HostMemory(128 * GIB, "the machine's free RAM"), card=None)
    monkeypatch.setattr(reserve, "this_machine", lambda: machine)
    monkeypatch.setattr(reserve, "_take", take)
    monkeypatch.setattr(reserve, "pinning_up_to", lambda _: nullcontext(pinnable * GIB))
    card, spec = (
        SimpleNamespace(used=lambda: GIB, free=lambda: 15 * GIB),
        StandIn("standin:qwen3-30b-a3b").spec(),
    )
    spec, plan = reserve.reserve(spec, EngineConfig(), card, Ranks(), lambda *_: None, ExitStack())
    assert ({str(each) for each in spec.expert_formats}, plan.needs.uses_disk) == ({format}, uses_disk)


def test_the_plan_of_the_headline_knows_the_packed_form(capsys):
    plans = {}
    for packing in ("auto", "off"):
        flags = ["--device-memory", "32GiB", "--expert-packing", packing, "--json"]
        assert not main(["plan", "standin:qwen3-30b-a3b", *flags])
        plans[packing] = json.loads(capsys.readouterr().out)
    packed, plain = plans.values()
    assert packed["host_bytes"]["server"] < 48 * GIB < 60 * GIB < plain["host_bytes"]["server"]
    assert packed["experts"]["resident"] > 1.3 * plain["experts"]["resident"]
    assert packed["page_classes"][0]["format"] == "bf12"


def test_a_stand_in_packs_with_more_outliers_than_granite_has():
    source = StandIn("standin:qwen3-30b-a3b:1")
    (page,) = source.spec().page_layouts("bfloat16")
    source.open().read_expert(0, 5, expert := Expert.at(torch.empty(page.nbytes, dtype=torch.uint8), page))
    for plain in expert[:2]:
        assert pack(matrix := Matrix.empty(replace(plain.layout, format=PACKING(plain.layout))), plain.values)
        assert (int(matrix.part("bases")[-1]) >> 8) / plain.values.numel() > 0.0001
