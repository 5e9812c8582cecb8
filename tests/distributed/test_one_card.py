"""What one GPU can show of tensor parallelism. The models share their shapes, so that little is compiled."""

from contextlib import ExitStack, closing, nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rimuru.checkpoint.source import WHOLE
from rimuru.config import EngineConfig
from rimuru.distributed.collectives import Collectives, join_group
from rimuru.distributed.group import form_ranks
from rimuru.distributed.links import Links
from rimuru.distributed.rendezvous import host_rendezvous
from rimuru.errors import EngineError
from rimuru.kernels import native
from tests.support.checkpoints import save_tiny
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.quantised import EXPERTS, Gptq, save_quantised
from tests.support.ranks import group_of, largest_difference

pytestmark = pytest.mark.gpu

CARD, BACKEND = "cuda:0", "nccl"
TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS, REPLIES = random_prompts([3, 21]), [full_logprobs(count) for count in (12, 5)]
SETTINGS = {
    "pool_memory": 8 << 20,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
    "max_model_len": 64,
    "memory_policy": "fixed",
    "resident_experts": 10,
}
CPU_LANE = {} if native.unavailable_reason() else {"cpu_threads": 1}
POLICY_FREE = SETTINGS | {"memory_policy": "auto", "resident_experts": None}
LANES = {
    "resident": {"memory_policy": "resident"},
    "fetch": {"expert_loading": "demand"},
    "cpu": {"expert_loading": "demand"} | CPU_LANE,
    "stream": {"expert_loading": "stream"},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives a model's folder, its oracle, and one rank's replies."""

    @cache
    def serve(name):
        folder, sizes = tmp_path_factory.mktemp(name), {"moe_intermediate_size": 64, "num_hidden_layers": 2}
        if name == "quantised":  # a rank's slice cuts each group in two
            oracle = save_quantised("qwen3_moe", folder, Gptq(group=64), EXPERTS, **sizes)
        else:
            oracle = save_tiny("qwen3_moe" if name == "plain" else "qwen3_5_moe", folder, **sizes)
        with harsh_engine(folder, device=CARD, **SETTINGS) as engine:
            return folder, oracle, run(engine, PROMPTS, REPLIES)

    return serve


class TestTwoRanksOverGloo:
    @pytest.fixture(scope="class")
    @staticmethod
    def pair():
        with group_of(2, CARD, **SETTINGS) as group:
            yield group

    @pytest.mark.parametrize("name", ["plain", "hybrid", "quantised"])
    def test_they_match_one_rank(self, pair, served, name):
        folder, oracle, expected = served(name)
        with pair.engine(folder, **CPU_LANE) as engine:
            assert engine._runner.cache.pool.device == torch.device(CARD)
            found = run(engine, PROMPTS, REPLIES)
        assert largest_difference(found, expected) < TOLERANCE
        assert oracle_errors(oracle, PROMPTS, found).max() < TOLERANCE
        first, second = pair.accounts
        assert second.scores == pytest.approx(first.scores, abs=1e-4)
        assert second.uses["fetch"] > 0
        assert first.uses["cpu"] > 0 or not CPU_LANE

    @pytest.mark.parametrize("lane", LANES)
    @pytest.mark.parametrize("name", ["glm4_moe", "mixed"])
    def test_a_sigmoid_router_and_two_page_classes_in_every_lane(self, pair, model, name, lane):
        if lane == "cpu" and not CPU_LANE:
            pytest.skip("needs the C++ kernel")
        (folder, oracle), settings = model(name), POLICY_FREE | LANES[lane]
        slots = None if lane == "resident" else 20
        size = pool_memory(folder, 200, slots, tensor_parallel_size=2, **LANES[lane])
        with pair.engine(folder, **settings | {"pool_memory": size}) as engine:
            assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
        assert pair.accounts[0].uses[lane] > 0

    @pytest.mark.parametrize(
        "name",
        [
            "llama",
            "qwen3",
            "flash-next",
            "gemma4",
            "latent",
            "nemotron_h",
            "minimax_m2",
            "deepseek_v4",
            "glm5",
        ],
    )
    def test_other_families(self, pair, model, name):
        folder, oracle = model(name)
        with pair.engine(folder, **POLICY_FREE) as engine:
            assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE


class TestOneRankOverNccl:
    @pytest.fixture(scope="class")
    @staticmethod
    def ranks():
        """Formed as several would be, with the trial all-reduce in a child process."""
        rendezvous, _store = host_rendezvous()
        with ExitStack() as resources:
            yield form_ranks(Links(0, {}), rendezvous, EngineConfig(device=CARD), resources)

    @pytest.mark.parametrize("doubling", [False, True])
    def test_its_all_reduce_is_inside_the_graph(self, ranks, served, doubling):
        """A sum over one rank changes nothing. So the values are also halved, for NCCL to double again."""
        (folder, _, expected), peers = served("plain"), ranks.peers

        def halve_and_double(values):
            peers._reduce(values.mul_(0.5), dist._make_nccl_premul_sum(2.0))

        calls = []
        with (
            mock.patch.object(
                peers, "all_reduce_sum", side_effect=halve_and_double if doubling else peers.all_reduce_sum
            ) as add,
            harsh_engine(folder, ranks=nullcontext(ranks), device=CARD, **SETTINGS) as engine,
        ):
            found = run(engine, PROMPTS, REPLIES, each_step=lambda: calls.append(add.call_count))
        assert dist.get_backend() == BACKEND
        assert largest_difference(found, expected) < TOLERANCE
        assert calls[-8] == calls[-1] > 0  # the last steps, which only decode, made no call from Python


def test_a_failure_aborts_nccl_and_frees_the_process_for_another_group():
    (rendezvous, _store), links = host_rendezvous(), Links(0, {})
    join_group(rendezvous.store("group"), rendezvous, WHOLE, BACKEND, torch.device(CARD))
    with closing(Collectives(links, alike=True)) as peers:
        peers.all_reduce_sum(values := torch.ones(8, dtype=torch.bfloat16, device=CARD))
        assert values.tolist() == [1] * 8
        links.fail(EngineError("A rank is gone"))
    assert not dist.is_initialized()
