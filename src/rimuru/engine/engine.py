"""The step loop. Each step is planned while the one before it runs."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial

import torch

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.builder import Assembly, assemble
from rimuru.engine.interface import Emit
from rimuru.engine.ranks.launcher import own_ranks
from rimuru.engine.requests import Requests
from rimuru.engine.runner.runner import QueuedStep
from rimuru.engine.sample.grammars import Compiler
from rimuru.engine.sample.sampler import Extras
from rimuru.engine.speculation import may_leave_out_head, without_head
from rimuru.engine.step_stats import StepStats
from rimuru.errors import SleepError, StartupError
from rimuru.images import PromptImage
from rimuru.kernels.operands import Counters
from rimuru.kernels.streams import Marker, download
from rimuru.models.spec import ModelSpec
from rimuru.records import LANES, EngineStats, ExpertMap, Limits
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span, StepPlan

logger = logging.getLogger(__name__)

_SLOW_STEP_SECONDS = 0.25  # beside which planning ahead saves next to nothing


def _start(
    source: ModelSource,
    config: EngineConfig,
    recording: bool,
    ranks: AbstractContextManager[Ranks] | None,
    resources: ExitStack,
) -> Assembly:
    """Only trying shows whether a head downloads, holds sound values and leaves room after the warm-up.

    Ranks that were started elsewhere end with a failure, so they get no second try.
    """
    loaded: list[ModelSpec] = []
    try:
        with ExitStack() as attempt:
            group = attempt.enter_context(ranks or own_ranks(source, config))
            parts = assemble(source, config, attempt, group, recording, loaded.append)
            resources.enter_context(attempt.pop_all())
            return parts
    except StartupError as error:
        if ranks is not None or not (loaded and loaded[0].drafts and may_leave_out_head(config)):
            raise
        logger.info("Starting again without the draft head, in case that is at fault: %s", str(error))
    gc.collect()  # the first try's memory must be free before the next plan
    torch.cuda.empty_cache()
    return _start(source, without_head(config), recording, None, resources)


class Engine:
    """Use it from one thread at a time."""

    def __init__(
        self,
        source: ModelSource,
        config: EngineConfig,
        recording: bool = False,
        ranks: AbstractContextManager[Ranks] | None = None,
    ) -> None:
        """`recording` is for an engine that only reads text to make a profile of it.

        It is rank 0 of `ranks`, or else of as many as it must start for `config`.
        """
        with ExitStack() as resources:
            parts = _start(source, config, recording, ranks, resources)
            end_tokens = source.end_tokens()
            compiler = resources.enter_context(closing(Compiler(source, parts.vocab_size, end_tokens)))
            self._resources = resources.pop_all()
        self._runner, self._scheduler, self._cpu_lane = parts.runner, parts.scheduler, parts.cpu_lane
        self.profiles, self._sleep = parts.profiles, parts.sleep
        self.speculator = parts.scheduler.speculator
        self.limits = Limits(
            parts.vocab_size,
            parts.max_model_len,
            parts.scheduler.pool_tokens,
            parts.scheduler.cached_page_tokens,
            parts.images,
        )
        self._windowed = source.spec().window is not None
        self._requests = Requests(parts.scheduler, compiler, self.limits, end_tokens, config.seed)
        self._peeked: tuple[torch.Tensor, Marker] | None = None  # the expert table, on its way to the host
        self._in_flight: QueuedStep | None = None
        self._steps, self._step_seconds, self._last_seconds, self._stream_seconds = 0, 0.0, 0.0, 0.0
        self._counters = self._counters_at_start = parts.counters.tolist()
        self._cpu_seconds_at_start, self._disk_bytes_at_start = self._cpu_seconds(), self._disk_bytes()
        assert parts.scheduler.governor is not None
        self._step_stats = StepStats(
            parts.scheduler.governor, self.speculator, parts.runner.cache, self._counters
        )
        if self.speculator is not None and parts.runner.verifier is not None:
            self.speculator.end_tokens = end_tokens
            parts.runner.verifier.end_at(end_tokens)

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        self._requests.add(request_id, prompt, params, images)

    def abort(self, request_id: str) -> None:
        self._requests.abort(request_id)

    def pause(self, request_id: str, paused: bool) -> None:
        self._scheduler.pause(request_id, paused)

    def step(self, emit: Emit, on_admission: Callable[[], None] | None = None) -> bool:
        """Runs one step, or a moment's housekeeping. Returns False once there is nothing left to do."""
        if self.is_asleep:
            return False
        with self._on_device():
            return self._step(emit, on_admission)

    @property
    def is_asleep(self) -> bool:
        return self._sleep is not None and self._sleep.is_asleep

    def sleep(self, level: int, emit: Emit, owns_process: bool = False) -> None:
        if self._sleep is None:
            raise SleepError("This engine cannot sleep: start it with enable_sleep_mode=True")
        if self.is_asleep:
            return
        with self._on_device():
            self._finish(emit)
            Marker(self._runner.cache.pool.device).wait()  # pages may be on the move with no step behind them
            self._runner.stop_polling()
            if not self._sleep.sleep(copies_weights=level == 1, owns_process=owns_process):
                self._requests.start_over()

    def wake_up(self) -> None:
        if self._sleep is not None and self.is_asleep:
            with self._on_device():
                self._sleep.wake_up()

    def peek(self) -> None:
        if self._peeked is None:
            cache = self._runner.cache
            with self._on_device():
                self._peeked = download(cache.table[: cache.layout.total]), Marker(cache.pool.device)

    def stats(self) -> EngineStats:
        scheduler, pool_bytes = self._scheduler, self._scheduler.pool_bytes()
        if self._windowed:  # its state pages hold keys and values
            pool_bytes.update(kv=pool_bytes["kv"] + pool_bytes["ssm"] + pool_bytes["conv"], ssm=0, conv=0)
        if self._in_flight is not None:
            staging = min(self._in_flight.borrowed_bytes, pool_bytes["experts"])
            pool_bytes.update(experts=pool_bytes["experts"] - staging, staging=staging)
        counters = [now - start for now, start in zip(self._counters, self._counters_at_start, strict=True)]
        return EngineStats(
            running=scheduler.num_running,
            waiting=scheduler.num_waiting + self._requests.num_compiling,
            kv_usage=scheduler.kv_usage,
            pool_bytes=pool_bytes,
            host_tier_bytes=scheduler.host_tier_bytes,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            expert_uses=dict(zip(LANES, counters, strict=False)),
            busy_seconds={
                "step": self._step_seconds,
                "experts": counters[Counters.EXPERT_NS] / 1e9,
                "bus": counters[Counters.BUS_NS] / 1e9 + self._stream_seconds,
                "cpu": self._cpu_seconds() - self._cpu_seconds_at_start,
            },
            expert_map=self._expert_map(),
            is_asleep=self.is_asleep,
            disk_read_bytes=None
            if self._runner.disk is None
            else self._disk_bytes() - self._disk_bytes_at_start,
            expert_bytes=self._runner.cache.layout.mean_bytes,
            drafts=None if self.speculator is None else self.speculator.counts,
        )

    def close(self) -> None:
        if not hasattr(self, "_runner"):
            return
        with self._on_device():
            try:
                self._runner.dismiss()
                Marker(self._runner.cache.pool.device).wait()  # queued work may need the CPU lane and store
                self.profiles.save()
            finally:
                self._resources.close()
                self._in_flight = self._cpu_lane = self._sleep = self.profiles.counter = None
                del self._runner, self._step_stats
                torch.cuda.empty_cache()

    def _on_device(self) -> AbstractContextManager[None]:
        """Kernels, events and graphs go to the current card, and each thread has its own."""
        return torch.cuda.device_of(self._runner.cache.pool.bytes)

    def _step(self, emit: Emit, on_admission: Callable[[], None] | None) -> bool:
        requests = self._requests
        if self._counters[Counters.CPU_STALLED]:
            self._start_over(emit)
        if (
            (running := self._in_flight)
            and self._scheduler.is_shared
            and (running.plan.streams or self._last_seconds > _SLOW_STEP_SECONDS)
        ):
            self._finish(emit)  # so that whoever arrives meanwhile is in the very next step
            return True
        self.profiles.save_if_due()
        if requests.num_compiling:
            requests.admit_compiled(emit, may_pause=self._in_flight is None and not self._scheduler.busy)
        lagging = requests.lagging(self._last_seconds, emit, may_pause=self._in_flight is None)
        if self._verifies and (lagging or not self._scheduler.may_run_ahead()):
            self._finish(emit)
            if self._counters[Counters.CPU_STALLED]:
                return True
        waiting, undrafted = self._scheduler.num_waiting, requests.undrafted(self._last_seconds)
        plan, runner = self._scheduler.schedule(lagging, undrafted), self._runner
        if on_admission is not None and self._scheduler.num_waiting < waiting:
            on_admission()
        runner.rearrange(plan)
        if not plan.spans:
            active = self._in_flight is not None or self._scheduler.busy or plan != StepPlan()
            self._finish(emit)
            self._step_stats.note_pause()
            return active or runner.rest() or requests.num_compiling > 0
        if not runner.replays_graph(plan):
            self._finish(emit)  # queueing a long pass can take as long as running it
            runner.read_ahead(plan, self._scheduler.upcoming)
        requests.begin(plan.spans)
        launch = runner.launch(plan, partial(self._extras, plan.spans, emit))
        try:
            self._finish(emit)
        finally:
            self._in_flight = launch
        return True

    @property
    def _verifies(self) -> bool:
        """Whether the step in flight has drafts."""
        return self._in_flight is not None and self._in_flight.samples.accepted is not None

    def _start_over(self, emit: Emit) -> None:
        """The step that stalled has spoilt pages, and so has any that was queued behind it."""
        self._finish(emit)
        self._runner.recover()
        late, remedy = "CPU lane", "lower --cpu-threads"
        if self._runner.reads_disk:
            late, remedy = f"disk or the {late}", f"stop other programs that use the disk, or {remedy}"
        logger.warning(
            "The %s gave no answer in time, as when the process is paused, so open requests are computed "
            "again. If this keeps happening, %s",
            late,
            remedy,
        )
        self._requests.start_over()
        self._counters[Counters.CPU_STALLED] = 0

    def _cpu_seconds(self) -> float:
        return 0.0 if self._cpu_lane is None else self._cpu_lane.workers.busy_seconds

    def _disk_bytes(self) -> int:
        return 0 if self._runner.disk is None else self._runner.disk.store.bytes_read

    def _finish(self, emit: Emit) -> None:
        """Waits for the step in flight, if any, and hands on its tokens."""
        if (launch := self._in_flight) is None:
            return
        self._in_flight = None
        self._counters = self._runner.finish(launch)
        if self._counters[Counters.CPU_STALLED]:
            return
        self._steps += 1
        self._last_seconds = seconds = launch.ended.seconds_since(launch.started)
        self._step_seconds += seconds
        self._step_stats.record(launch, seconds, self._counters)
        self._stream_seconds += sum(end.seconds_since(start) for start, end in launch.copies)
        self._requests.commit(launch.plan, launch.samples, emit)

    def _extras(self, spans: list[Span], emit: Emit) -> Extras:
        """Penalties and grammars depend on the last token, and draws on how many drafts were right.

        Those are awaited once the next pass is queued.
        """
        if self._verifies or self._requests.need_last_token(spans):
            self._finish(emit)
        return self._requests.extras(spans, self._runner.drafts)

    def _expert_map(self) -> ExpertMap | None:
        if self._peeked is None or not (self._in_flight is None or self._peeked[1].is_passed()):
            return None
        (table, copied), self._peeked = self._peeked, None
        copied.wait()
        return ExpertMap(self._runner.cache.layout.per_layer, (table.numpy() >= 0).tobytes())
