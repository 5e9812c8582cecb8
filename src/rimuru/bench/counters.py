"""What the server's /metrics say about its steps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from rimuru.bench.errors import BenchError
from rimuru.records import HOLDERS, LANES

COUNTER_LAG_SECONDS = 0.02  # ample for a step's counters to follow its tokens
_PARTS = ("step", "experts", "bus", "cpu")
_RUNNING, _PREEMPTIONS = "vllm:num_requests_running", "vllm:num_preemptions_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_LABEL_OF = {
    _ACCEPTED: "",
    _RUNNING: "",
    _PREEMPTIONS: "",
    "rimuru:steps_total": "",
    "rimuru:expert_uses_total": "lane",
    "rimuru:busy_seconds_total": "part",
    "rimuru:pool_bytes": "holder",
    "rimuru:expert_bytes": "",
}

Scrapes = tuple[str, str]  # the text of /metrics at the two ends of a window


@dataclass(frozen=True)
class Activity:
    """What the server did within some windows."""

    steps: float
    expert_uses: dict[str, float]  # by lane
    busy_seconds: dict[str, float]  # by part
    pool_bytes: dict[str, float]  # by holder, at the end of the last window
    expert_bytes: float = 0  # of one, as the server holds it; 0 if it does not say
    accepted_drafts: float = 0


def activity(windows: Iterable[Scrapes]) -> Activity | None:
    """None if the server counted no steps."""
    growth: Counter[tuple[str, str]] = Counter()
    last: Counter[tuple[str, str]] = Counter()
    for before, after in windows:
        last = _samples(after)
        growth.update(last)
        growth.subtract(_samples(before))
    if (steps := growth["rimuru:steps_total", ""]) <= 0:
        return None
    return Activity(
        steps=steps,
        expert_uses={lane: growth["rimuru:expert_uses_total", lane] for lane in LANES},
        busy_seconds={part: growth["rimuru:busy_seconds_total", part] for part in _PARTS},
        pool_bytes={holder: last["rimuru:pool_bytes", holder] for holder in HOLDERS},
        expert_bytes=last["rimuru:expert_bytes", ""],
        accepted_drafts=growth[_ACCEPTED, ""],
    )


@dataclass(frozen=True)
class Occupancy:
    """The server at one moment."""

    running: float
    preemptions: float | None  # so far
    pool_bytes: dict[str, float] | None  # by holder


def occupancy(scrape: str) -> Occupancy | None:
    """None if the server does not count its running requests."""
    values = _samples(scrape)
    if (_RUNNING, "") not in values:
        return None
    pool: dict[str, float] = {holder: values["rimuru:pool_bytes", holder] for holder in HOLDERS}
    return Occupancy(
        values[_RUNNING, ""], values.get((_PREEMPTIONS, "")), pool if any(pool.values()) else None
    )


def held_by_prefixes(scrape: str) -> float | None:
    """Bytes of the pool. None if the server does not say."""
    return _samples(scrape).get(("rimuru:pool_bytes", "prefix"))


def _samples(text: str) -> Counter[tuple[str, str]]:
    """Values by metric and telling label, summed over all other labels."""
    values: Counter[tuple[str, str]] = Counter()
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name in _LABEL_OF:
                    values.update(
                        {(sample.name, sample.labels.get(_LABEL_OF[sample.name], "")): sample.value}
                    )
    except ValueError as error:
        raise BenchError(f"The server's /metrics are not in Prometheus's format: {error}") from None
    return values
