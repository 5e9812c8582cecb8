"""Prometheus metrics. Those that vLLM has too keep its names and labels, so that its dashboards work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rimuru.records import DraftCounts, EngineStats, FinishReason, TokenEvent
from rimuru.server.dashboard.feed import Feed

_LABELS = ("model_name", "engine")
_SECONDS = [step * 10**power / 1000 for power in range(7) for step in (1, 2, 3, 5, 7.5)][:-2]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


@dataclass(slots=True)
class Progress:
    """Of one choice. Times are `time.monotonic`'s."""

    prompt_tokens: int
    arrived: float
    choices: int = 1  # of the same prompt
    finished: list[int] = field(default_factory=list)  # the lengths of those that have ended; they share it
    tokens: int = 0
    first_token: float = 0.0
    last_token: float = 0.0
    prefill_seconds: float = 0.0

    @classmethod
    def of_choices(cls, prompt_tokens: int, arrived: float, n: int) -> list[Self]:
        finished: list[int] = []
        return [cls(prompt_tokens, arrived, n, finished) for _ in range(n)]


class Metrics(Collector):
    def __init__(self, model_name: str, stats: EngineStats) -> None:
        self.feed = Feed(stats)  # it has the engine's latest figures
        self._labels = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)

        def counter(name: str, text: str) -> Any:
            return Counter(f"vllm:{name}", text, _LABELS, registry=self._registry).labels(*self._labels)

        def histogram(name: str, text: str) -> Any:
            buckets = _SECONDS if name.endswith("_seconds") else _TOKENS
            family = Histogram(f"vllm:{name}", text, _LABELS, registry=self._registry, buckets=buckets)
            return family.labels(*self._labels)

        self._prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that have been read.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        successes = Counter(
            "vllm:request_success",
            "Finished requests.",
            (*_LABELS, "finished_reason"),
            registry=self._registry,
        )
        self._successes = {
            reason: successes.labels(*self._labels, reason) for reason in get_args(FinishReason)
        }
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._decode_time = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._token_time = histogram("request_time_per_output_token_seconds", "Mean time between tokens.")
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a finished request's prompt.")
        self._reply_length = histogram("request_generation_tokens", "Tokens in a finished request's reply.")
        self._longest_choice = histogram("request_max_num_generation_tokens", "A prompt's longest choice.")
        self._queue_time = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill_time = histogram("request_prefill_time_seconds", "From then to the first token.")

    def count_token(self, progress: Progress, event: TokenEvent, now: float) -> None:
        history = self.feed.history
        history.advance(self.feed.stats, now)
        history.count_token()
        if progress.tokens:
            self._between_tokens.observe(now - progress.last_token)
        else:
            progress.first_token, progress.prefill_seconds = now, event.prefill_seconds
            self._first_token.observe(now - progress.arrived)
            history.count_prompt(progress.prompt_tokens, now - progress.arrived)
            self._prompt_tokens.inc(progress.prompt_tokens)
            self._cache_queries.inc(progress.prompt_tokens)
            self._cache_hits.inc(event.cached_tokens)
        progress.tokens += 1
        progress.last_token = now
        self._generation_tokens.inc()

    def count_finish(self, progress: Progress, reason: FinishReason) -> None:
        decode_time = progress.last_token - progress.first_token
        self._successes[reason].inc()
        self._latency.observe(progress.last_token - progress.arrived)
        self._decode_time.observe(decode_time)
        if progress.tokens > 1:
            self._token_time.observe(decode_time / (progress.tokens - 1))
        self._prompt_length.observe(progress.prompt_tokens)
        self._reply_length.observe(progress.tokens)
        self._queue_time.observe(max(progress.first_token - progress.arrived - progress.prefill_seconds, 0))
        self._prefill_time.observe(progress.prefill_seconds)
        progress.finished.append(progress.tokens)
        if len(progress.finished) == progress.choices:
            self._longest_choice.observe(max(progress.finished))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The metrics that the engine keeps."""
        stats, gauge, counter = self.feed.stats, GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Requests being computed.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (
                gauge,
                "kv_cache_usage_perc",
                "KV in use, from 0 to 1 of what the pool can hold.",
                stats.kv_usage,
            ),
            (counter, "num_preemptions", "Requests put back in the queue.", stats.preemptions),
        ):
            family = kind(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        for kind, name, text, label, values in (
            (gauge, "pool_bytes", "The pool, by what holds it.", "holder", stats.pool_bytes),
            (counter, "expert_uses", "Experts needed, by how they were served.", "lane", stats.expert_uses),
            (counter, "busy_seconds", "Time for which each part was busy.", "part", stats.busy_seconds),
        ):
            family = kind(f"rimuru:{name}", text, labels=[label])
            for key, amount in values.items():
                family.add_metric([key], amount)
            yield family
        family = gauge("vllm:engine_sleep_state", "1 for its state.", labels=(*_LABELS, "sleep_state"))
        family.add_metric((*self._labels, "awake"), not stats.is_asleep)
        family.add_metric((*self._labels, "weights_offloaded"), stats.is_asleep)
        yield family
        yield gauge("rimuru:host_tier_bytes", "The part of the host tier in use.", stats.host_tier_bytes)
        text = "Read from the disk for experts that RAM lacked."
        yield counter("rimuru:expert_disk_read_bytes", text, stats.disk_read_bytes or 0)
        yield gauge("rimuru:expert_bytes", "One expert as it is held, on average.", stats.expert_bytes)
        yield counter("rimuru:steps", "Steps that the engine has run.", stats.steps)
        if stats.drafts is not None:
            yield from self._draft_metrics(stats.drafts)

    def _draft_metrics(self, drafts: DraftCounts) -> Iterator[Metric]:
        for name, text, value in (
            ("drafts", "Times that a request had drafts in a step.", drafts.spans),
            ("draft_tokens", "Tokens drafted.", drafts.tokens),
            ("accepted_tokens", "Drafted tokens that were right.", sum(drafts.accepted)),
        ):
            family = CounterMetricFamily(f"vllm:spec_decode_num_{name}", text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "The same, by their place in a draft."
        family = CounterMetricFamily(name, text, labels=(*_LABELS, "position"))
        for position, count in enumerate(drafts.accepted):
            family.add_metric((*self._labels, str(position)), count)
        yield family
