import dataclasses

from rimuru.records import EngineStats
from rimuru.server.dashboard.history import KEPT_SECONDS, History

IDLE = EngineStats(0, 0, 0.0, {"experts": 8, "kv": 0}, 0, 0, 0, {"resident": 100}, {})
BUSY = dataclasses.replace(IDLE, running=3, pool_bytes={"experts": 2, "kv": 6}, expert_uses={"resident": 107})


def column(history, name):
    return [second[name] for second in history.seconds]


def test_each_second_has_its_own_counts_and_the_gauges_that_it_ended_with():
    history = History(IDLE, now=10.0)
    history.advance(IDLE, 12.2)
    history.count_prompt(30, wait=0.5)
    history.count_prompt(10, wait=1.5)
    history.advance(BUSY, 12.9)
    history.count_token()
    history.advance(BUSY, 14.1)
    assert column(history, "running") == [0, 0, 0, 3, 3]
    assert column(history, "prompt_tokens") == [0, 0, 0, 40, 0]
    assert column(history, "generated_tokens") == [0, 0, 0, 1, 0]
    assert column(history, "first_token_seconds") == [0, 0, 0, 1.0, 0]
    assert [uses["resident"] for uses in column(history, "expert_uses")] == [0, 0, 0, 7, 0]


def test_the_disks_reads_are_by_second_and_absent_without_that_tier():
    assert column(History(IDLE, now=0.0), "disk_read_bytes") == [None]
    history = History(dataclasses.replace(IDLE, disk_read_bytes=0), now=0.0)
    history.advance(dataclasses.replace(IDLE, disk_read_bytes=70), 2.5)
    assert column(history, "disk_read_bytes") == [0, 70, 0]


def test_a_long_silence_leaves_nothing_of_what_came_before():
    history = History(IDLE, now=0.0)
    history.count_token()
    history.advance(IDLE, 1e12)
    assert column(history, "generated_tokens") == [0] * KEPT_SECONDS
