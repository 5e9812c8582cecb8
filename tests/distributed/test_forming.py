"""How ranks find their cards, cores and transport, with fakes for the hardware and threads for the ranks."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.shards import slice_spec, valid_sizes
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.distributed import group, placement, probe, torchrun
from rimuru.distributed.collectives import Collectives
from rimuru.distributed.group import Ranks
from rimuru.distributed.links import Links
from rimuru.distributed.placement import Place
from rimuru.distributed.rendezvous import host_rendezvous
from rimuru.engine.engine import Engine
from rimuru.engine.ranks import checks
from rimuru.engine.sizing import reserve
from rimuru.engine.sizing.machine import RANK_BYTES, MachineMemory
from rimuru.errors import EngineError, StartupError
from rimuru.experts.lanes.rates import measure_bus
from rimuru.quant.codecs.integer import Int4
from rimuru.quant.codecs.minifloat import Fp8
from rimuru.quant.formats import Format
from rimuru.sampling import SamplingParams
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB
from tests.support.engines import run
from tests.support.weights import read_all

CPU = torch.device("cpu")


@pytest.fixture
def trio():
    """Three ranks on one machine, linked but without collectives."""
    pairs = {rank: socket.socketpair() for rank in (1, 2)}
    links = [Links(0, {rank: pair[0] for rank, pair in pairs.items()})]
    links += [Links(rank, {0: pair[1]}) for rank, pair in pairs.items()]
    yield [Ranks(shard=Shard(each.rank, 3), links=each, neighbours=(0, 1, 2)) for each in links]
    for each in links:
        each.close()


def at_once(function, *arguments):
    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(function, *arguments))


@pytest.mark.parametrize("format", [Format(), Fp8(128), Int4(128)])
@pytest.mark.parametrize(("name", "size"), [("qwen3.5-122b-a10b", 8), ("qwen3.5-35b-a3b", 2)])
def test_the_typical_deployments_split_without_repeating_an_expert(name, size, format):
    spec = replace(StandIn(f"standin:{name}").spec().with_expert_format(format), dense_format=format)
    assert size in valid_sizes(spec)
    assert (
        size * slice_spec(spec, size).page_layouts("bfloat16")[0].nbytes
        == spec.page_layouts("bfloat16")[0].nbytes
    )


def test_a_stand_ins_slices_route_as_the_whole_does_and_differ_elsewhere():
    source = StandIn("standin:tiny-int4:1")
    whole, first, second = (read_all(source, shard) for shard in (WHOLE, Shard(0, 2), Shard(1, 2)))
    for name in ("embedding", "head", "layers.0.router"):
        assert torch.equal(whole[name], first[name]) and torch.equal(whole[name], second[name])
    assert not torch.equal(first[0, 3, "down"], second[0, 3, "down"])


def test_one_rank_makes_no_collective_and_its_bus_can_be_timed(monkeypatch):
    monkeypatch.delattr(dist, "init_process_group")
    monkeypatch.delattr(dist, "all_reduce")
    with closing(
        Engine(StandIn("standin:tiny:1"), EngineConfig(device="cpu", pool_memory=8 << 20))
    ) as engine:
        (events,) = run(engine, [[5]], SamplingParams(temperature=0, max_tokens=2))
        assert [event.token for event in events] == [6, 7]
        assert 1e6 < measure_bus(engine._runner._context) < 1e13


def test_one_ranks_error_reaches_all_while_they_wait(trio):
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(ranks.least, 1) for ranks in trio[:2]]
        trio[2].links.close(StartupError("Rank 2: no room"))
        assert [str(wait.exception(20)) for wait in waits] == ["Rank 2: no room"] * 2
    assert isinstance(waits[0].exception(), StartupError)


def test_a_rank_that_leaves_in_good_order_is_no_failure(trio):
    trio[0].links.close()
    with pytest.raises(EngineError):
        trio[1].links.receive()
    assert trio[1].links.failure is None


def test_machines_with_other_settings_are_refused(trio):
    source, config = StandIn("standin:tiny"), EngineConfig(pool_memory=GIB)
    checks.require_same_settings(trio[0], source, config)
    checks.require_same_settings(trio[1], source, replace(config, pool_memory=2 * GIB))
    with pytest.raises(StartupError, match="--dtype is float16 here and auto on rank 0"):
        checks.require_same_settings(trio[2], source, replace(config, dtype="float16"))


def test_machines_with_other_weights_of_the_same_shape_are_refused(trio, model, tmp_path):
    folder = model("plain")[0]
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: 1.01 * values for name, values in tensors.items()}, tuned / "model.safetensors")

    def check(ranks, source):
        with closing(source.open(Shard(ranks.shard.rank, 4))) as weights:
            checks.require_same_routers(ranks, source, weights)

    for ranks in trio[:2]:
        check(ranks, Checkpoint(str(folder)))
    with pytest.raises(StartupError, match="tuned has other weights here than rank 0's model"):
        check(trio[2], Checkpoint(str(tuned)))


def test_only_the_first_rank_of_each_machine_downloads(trio):
    machines, at_hand, downloaders = [(0, 1), (0, 1), (2,)], set(), []
    both_download = threading.Barrier(2, timeout=20)

    def download(shard):
        if machines[shard.rank] not in at_hand:
            downloaders.append(shard.rank)
            both_download.wait()
            at_hand.add(machines[shard.rank])
        return mock.Mock()

    def start(ranks, neighbours):
        with replace(ranks, neighbours=neighbours).open_slice(SimpleNamespace(open=download)):
            pass

    at_once(start, trio, machines)
    assert sorted(downloaders) == [0, 2]


def test_ranks_share_the_hosts_ram_and_keep_the_same_experts_off_it(trio, monkeypatch):
    """On fake cards. Rank 2's machine is the short one, and the others follow it."""
    card = SimpleNamespace(used=lambda: 0, free=lambda: 80 * GIB)
    spec = slice_spec(StandIn("standin:qwen3-30b-a3b").spec(), 4)
    ample = MachineMemory(ram=256 * GIB, free=HostMemory(256 * GIB, "the machine's RAM"))
    monkeypatch.setattr(reserve, "this_machine", lambda: ample)
    monkeypatch.setattr(reserve, "HostBuffer", mock.Mock())

    def start(ranks, host_memory):
        own, config = replace(spec, tied_head=not ranks.leads), EngineConfig(host_memory=host_memory * GIB)
        return reserve.reserve(own, config, card, ranks, mock.Mock(), ExitStack()).plan.needs

    needs = at_once(start, trio, [200, 200, 36])
    (store,) = {each.store_bytes for each in needs}
    assert 0 < needs[0].experts.offloadable < needs[0].experts.total
    assert [each.host_embedding_bytes > 0 for each in needs] == [True, False, False]
    assert 27.9 * GIB < 3 * store + needs[0].host_embedding_bytes + 2 * RANK_BYTES <= 28 * GIB


def test_each_bus_is_reported_and_a_slow_one_is_named(trio, caplog):
    with caplog.at_level(logging.INFO):
        at_once(checks.report_buses, trio, [24e9, 6e9, 25e9])
    rates, warning = caplog.messages
    assert "24, 6, 25 GB/s" in rates and warning.startswith("Rank 1's bus has 24%")


@pytest.fixture
def trial(monkeypatch):
    """Gives an attempt whose child runs a line of Python."""

    def attempt(program, name):
        def start(*arguments, **options):
            return subprocess.Popen([sys.executable, "-c", f"import os, time; {program}"], **options)

        monkeypatch.setattr(probe, "start_program", start)
        monkeypatch.setattr(probe, "TRIAL_SECONDS", 0.2 if name == "direct" and "sleep" in program else 60)
        return probe.all_reduce_works(None, WHOLE, "nccl", CPU, name)

    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_P2P_DISABLE", None)
        yield lambda program: partial(attempt, program)


def test_a_hanging_all_reduce_is_tried_again_without_peer_to_peer(trial, caplog):
    probe.choose_transport(Links(0, {}), trial("pass"))
    assert "NCCL_P2P_DISABLE" not in os.environ and not caplog.messages
    probe.choose_transport(Links(0, {}), trial("'NCCL_P2P_DISABLE' in os.environ or time.sleep(600)"))
    assert os.environ["NCCL_P2P_DISABLE"] == "1"
    assert "works with NCCL_P2P_DISABLE=1" in caplog.text
    with pytest.raises(StartupError, match="even with NCCL_P2P_DISABLE=1"):
        probe.choose_transport(Links(0, {}), trial("os._exit(1)"))


def test_every_rank_retries_if_one_ranks_trial_fails(trio, trial):
    def choose(ranks):
        names = []
        probe.choose_transport(
            ranks.links, lambda name: names.append(name) or (ranks.shard.rank, name) != (2, "direct")
        )
        return names

    assert at_once(choose, trio) == [["direct", "staged"]] * 3


def test_the_real_trial_passes_between_two_processes():
    rendezvous, _store = host_rendezvous()
    assert (
        at_once(lambda rank: probe.all_reduce_works(rendezvous, Shard(rank, 2), "gloo", CPU, "a"), [0, 1])
        == [True] * 2
    )


@pytest.mark.parametrize(("alike", "calls"), [(True, 0), (False, 1)])
def test_only_unlike_devices_spend_a_collective_on_the_routing(monkeypatch, alike, calls):
    monkeypatch.setattr("rimuru.distributed.collectives.dist", fake := mock.Mock())
    Collectives(Links(0, {}), alike).make_identical(torch.zeros(2))
    assert [call.args[1] for call in fake.all_reduce.call_args_list] == [fake.ReduceOp.MAX] * calls


class TestEndingNccl:
    """The real one ends only once no graph holds its calls, and takes no call meanwhile."""

    @pytest.fixture
    def nccl(self, monkeypatch):
        monkeypatch.setattr("rimuru.distributed.collectives.dist", fake := mock.Mock())
        fake.get_backend.return_value = "nccl"
        return fake

    @pytest.mark.parametrize("lost_a_rank", [False, True])
    def test_an_errors_traceback_keeps_no_graph(self, nccl, lost_a_rank):
        links, graphs, alive = Links(0, {}), weakref.WeakSet(), []
        for end in (nccl.group.WORLD.abort, nccl.destroy_process_group):
            end.side_effect = lambda: alive.append(len(graphs))

        def capture():
            graphs.add(graph := torch.nn.Identity())
            raise torch.OutOfMemoryError(repr(graph))

        with suppress(StartupError), closing(Collectives(links, alike=True)):
            try:
                capture()
            except torch.OutOfMemoryError as error:
                if lost_a_rank:
                    links.fail(EngineError("A rank is gone"))
                raise StartupError("No room") from error
        assert set(alive) == {0}

    def test_no_call_follows_an_abort(self, nccl):
        peers = Collectives(links := Links(0, {}), alike=True)
        links.fail(EngineError("A rank is gone"))
        with pytest.raises(EngineError, match="A rank is gone"):
            peers.all_reduce_sum(torch.zeros(2))
        assert nccl.group.WORLD.abort.called and not nccl.all_reduce.called

    def test_a_call_that_waits_for_the_lost_rank_is_aborted(self, nccl):
        peers = Collectives(links := Links(0, {}), alike=True)
        called, aborted = threading.Event(), threading.Event()
        nccl.all_reduce.side_effect = lambda *arguments: called.set() or aborted.wait(60)
        nccl.group.WORLD.abort.side_effect = aborted.set
        with ThreadPoolExecutor() as threads:
            call = threads.submit(peers.all_reduce_sum, torch.zeros(2))
            assert called.wait(20)
            threads.submit(links.fail, EngineError("A rank is gone"))
            call.result(20)
        assert aborted.is_set()


@pytest.mark.parametrize(
    ("cards", "pool", "outcome"),
    [
        ([None, None], None, "gloo"),
        (["a", "b"], None, "nccl"),
        (["a", "a"], GIB, "gloo"),
        (["a", "a"], None, "several ranks on one card"),
        (["a", None], None, "rank 1 has no GPU"),
    ],
)
def test_the_backend_follows_the_cards(cards, pool, outcome):
    try:
        found = group._backend(
            [Place(card, "", frozenset()) for card in cards], EngineConfig(pool_memory=pool), WHOLE
        )
    except StartupError as error:
        found = str(error)
    assert outcome in found


def test_each_rank_of_a_machine_takes_its_own_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    assert [placement.own_device("cuda", [4, 5], rank).index for rank in (4, 5)] == [0, 1]
    with pytest.raises(StartupError, match="3 ranks, but torch sees 2 CUDA devices"):
        placement.own_device("cuda", [0, 1, 2], 0)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
class TestNuma:
    def test_a_cards_cpus_are_those_of_its_node_that_the_process_may_use(self, tmp_path, monkeypatch):
        (tmp_path / "0000:c1:00.0").mkdir()
        (tmp_path / "0000:c1:00.0" / "local_cpulist").write_text("8-11,24,26-27\n")
        addresses = {"far": "00000000:C1:00.0", "unlisted": "00000000:01:00.0"}
        monkeypatch.setattr(placement, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(10, 27)))
        with mock.patch.multiple(
            placement.pynvml,
            nvmlInit=lambda: None,
            nvmlDeviceGetHandleByUUID=addresses.get,
            nvmlDeviceGetPciInfo=lambda address: SimpleNamespace(busId=address),
        ):
            assert placement.near_cpus("far") == {10, 11, 24, 26}
            assert placement.near_cpus("unlisted") == set()

    @pytest.mark.parametrize(("quota", "shares"), [(32, [5, 5, 5, 8]), (12, [3] * 4), (2, [1] * 4)])
    def test_cores_are_shared_out_by_node_and_within_the_quota(self, monkeypatch, quota, shares):
        monkeypatch.setattr(placement, "usable_cpus", lambda among=range(32): min(len(among), quota))
        everyone = [Place("", "", frozenset(range(first, first + 16))) for first in (0, 0, 0, 16)]
        assert [placement.share_of_cores(own, everyone) for own in everyone] == shares

    def test_threads_stay_near_the_card_until_the_rank_closes(self):
        allowed = os.sched_getaffinity(0)
        with placement.settled(Place("", "", frozenset([max(allowed)])), 1), ThreadPoolExecutor() as threads:
            assert threads.submit(os.sched_getaffinity, 0).result() == {max(allowed)}
        assert os.sched_getaffinity(0) == allowed


def test_torchruns_processes_must_be_as_many_as_the_ranks(monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    assert torchrun.own_rank(2) is None  # some other launcher's variables
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert torchrun.own_rank(4) == 3
    with pytest.raises(StartupError, match="is 1, but torchrun started 4 processes"):
        torchrun.own_rank(1)


def test_a_connection_without_a_ticket_is_not_taken_for_a_rank():
    rendezvous, _store = host_rendezvous()
    with ThreadPoolExecutor() as threads:
        accepted = threads.submit(torchrun.accept_followers, rendezvous, 2)
        port = int(rendezvous.store("links").get("1").split()[0])
        with socket.create_connection((rendezvous.host, port)) as stray:
            stray.sendall(bytes(16))
            assert stray.recv(1) == b""
        with torchrun.reach_leader(rendezvous, 1) as ours, accepted.result(20)[1] as theirs:
            assert ours.getsockname() == theirs.getpeername()
