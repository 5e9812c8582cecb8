from dataclasses import replace

import pytest

from rimuru.bench.traces import Arrival
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.plan import routing, simulation
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.plan.simulation import Simulation
from rimuru.plan.speed import Speeds
from rimuru.utils.units import MIB


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(routing, "_LOGITS_PER_STEP", 256)


def start(name="tiny", pool=5 * MIB):
    spec, machine = StandIn(f"standin:{name}").spec(), Machine()
    fitted = fit(spec, EngineConfig(pool_memory=pool), machine.card)
    speeds = Speeds(fitted, machine.rates(14))
    return Simulation(fitted, speeds), speeds


def test_a_lone_request_runs_at_the_speed_of_the_table():
    server, speeds = start(pool=64 * MIB)
    outcome = server.run([Arrival(0, 256, 256)] * 2, True, lambda: None)
    assert (outcome.peak_running, outcome.output_tokens) == (1, 512)
    assert outcome.mean_tpot_seconds == pytest.approx(speeds.decode(1).step_seconds, rel=0.01)
    assert outcome.seconds == pytest.approx(2 * (outcome.mean_ttft_seconds + 255 * outcome.mean_tpot_seconds))


@pytest.mark.parametrize("name", ["tiny", "tiny-hybrid"])
def test_experts_yield_to_a_flood_and_return(name, monkeypatch):
    monkeypatch.setattr(simulation, "_MOST_POINTS", 50)
    server, _ = start(name)
    outcome = server.run([Arrival(0, 100, 60)] * 64, False, server.scheduler.check)
    assert outcome.output_tokens == 64 * 60 and 1 < outcome.peak_running < 64
    server.run([Arrival(0.01, 10, 2)], False, server.scheduler.check)
    times, pools = zip(*server.timeline, strict=True)
    assert list(times) == sorted(times) and 20 <= len(times) <= 50 and times[-1] > outcome.seconds + 0.01
    assert len({sum(pool.values()) for pool in pools}) == 1
    experts = [pool["experts"] for pool in pools]
    assert min(experts) < 0.4 * experts[0] and experts[-1] > 0.9 * experts[0]


def test_shared_blocks_are_found_in_the_prefix_cache():
    server, _ = start(pool=64 * MIB)
    prompt = Arrival(0, 8192, 1, tuple(range(16)))
    first, again, other = (
        server.run([arrival], False, lambda: None).mean_ttft_seconds
        for arrival in (prompt, prompt, replace(prompt, blocks=()))
    )
    assert again < first / 2 and other == pytest.approx(first)


def test_prompts_wait_for_their_ngram_rows_but_for_those_read_ahead(monkeypatch):
    spec, machine = StandIn("standin:qwen3.8-flash-next-nvfp4:4").spec(), Machine()
    fitted = fit(spec, EngineConfig(pool_memory=8 << 30, max_num_batched_tokens=4096), machine.card)
    speeds, reading = Speeds(fitted, machine.rates(14)), 4096 * 16 / Speeds.TABLE_ROW_RATE

    def seconds(*arrivals):
        return Simulation(fitted, speeds).run(arrivals, False, lambda: None).seconds

    one, three = speeds.first_token_seconds(4096), speeds.first_token_seconds(3 * 4096)
    hidden = sum(speeds.step(0, 0, [(4096, before)], fitted.slots.most).seconds for before in (0, 4096))
    queued, apart = (seconds(Arrival(0, 4096, 1), Arrival(later, 4096, 1)) for later in (0, 0.001))
    monkeypatch.setattr(Speeds, "TABLE_ROW_RATE", 1e30)
    assert one == pytest.approx(reading + speeds.first_token_seconds(4096))
    assert three == pytest.approx(
        3 * reading + speeds.first_token_seconds(3 * 4096) - hidden, abs=hidden / 10
    )
    computing = seconds(Arrival(0, 4096, 1))
    assert computing < reading
    assert (queued, apart) == pytest.approx(
        (2 * reading + computing, 2 * reading + 2 * computing), abs=computing / 10
    )
