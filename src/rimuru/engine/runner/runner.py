"""Turns the scheduler's plans into work on the device, without waiting for it."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from rimuru.config import EngineConfig
from rimuru.engine.runner.drafter import Drafter
from rimuru.engine.runner.graphs import DecodeGraphs
from rimuru.engine.runner.images import StepImages
from rimuru.engine.runner.inputs import Shape, StepInputs
from rimuru.engine.runner.passes import Pass, Sequel, capture_sequel
from rimuru.engine.runner.read_ahead import prompt_rows
from rimuru.engine.runner.verifier import DraftVerifier
from rimuru.engine.sample.sampler import Extras, Sampler, Samples
from rimuru.experts.disk.cache import DiskCache
from rimuru.experts.disk.lanes import DiskLanes
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.demand import DemandRuntime
from rimuru.experts.lanes.stream import StreamRuntime
from rimuru.experts.profiles.uses import UseCounter
from rimuru.experts.runtime import ExpertRuntime, MoEContext
from rimuru.kernels.operands import Counters
from rimuru.kernels.streams import Marker, download
from rimuru.layers.batch import Batch
from rimuru.layers.peers import Peers
from rimuru.models.decoder import Decoder
from rimuru.scheduler.plan import Span, StepPlan, Upcoming, verified_rows
from rimuru.utils.units import MIB

_IDLE_FILL_BYTES = 64 * MIB  # at a time, so that a request that arrives meanwhile hardly waits


@dataclass(frozen=True)
class QueuedStep:
    """A step that is queued. Its tensors are on the host, and readable once `ended` is passed."""

    plan: StepPlan
    samples: Samples
    counters: Tensor
    started: Marker
    ended: Marker
    copies: list[tuple[Marker, Marker]]  # the stream lane's
    borrowed_bytes: int  # of the slots that serve as loading buffers


class Runner:
    has_output_head = True  # of several ranks, only the first

    def __init__(
        self,
        model: Decoder,
        context: MoEContext,
        cpu_lane: CpuLane | None,
        config: EngineConfig,
        max_rows: int,
        max_pages: int,
        host_tier: Tensor,
        peers: Peers | None = None,
    ) -> None:
        """A step has at most `max_rows` tokens, and its spans list at most `max_pages` KV pages."""
        self.cache, self.host_tier = context.cache, host_tier
        self._model, self._context, self._cpu_lane, self._peers = model, context, cpu_lane, peers
        self._loading = config.expert_loading
        self._adaptive = config.keeps_scores
        spec, pool = model.spec, context.cache.pool
        caches = spec.caches(str(model.dtype).removeprefix("torch."), config.kv_cache_dtype)
        self._kv, self._states = pool.kv_layers(caches, model.dtype), pool.state_layers(caches)
        self._inputs = StepInputs(
            max_rows, max_pages, pool.geometry.kv_tokens, caches.state_size, self._adaptive, pool.device
        )
        self.images = StepImages(spec, max_rows, pool.device)
        self._sampler = Sampler(model, max_rows, context.scratch, context.kernels)
        self.verifier = (
            DraftVerifier(self._sampler, spec.vocab_size, pool.geometry.kv_tokens)
            if config.speculates and spec.rolls_back
            else None
        )
        self._verified_rows, self._drafter = verified_rows(max_rows), None
        if self.verifier is not None and spec.drafts:
            buffers = self._sampler.sampled, self._inputs.buffer
            self._drafter = Drafter(
                model,
                self.verifier,
                *buffers,
                max_rows,
                pool.geometry.kv_tokens,
                float(self._adaptive),
                self.has_output_head,
            )
        # What a pass hands to the sampler.
        hidden = pool.memory.take(max_rows * spec.hidden_size * model.dtype.itemsize, "activations")
        self._hidden = hidden.view(model.dtype).view(max_rows, spec.hidden_size)
        self._resident = ExpertRuntime(context)
        self.disk = DiskLanes(context, cpu_lane) if isinstance(context.cache, DiskCache) else None
        if self.disk is None:
            # Only over a disk do the steps that replay no graph have a runtime of their own.
            self._demand = self._eager_demand = DemandRuntime(context, cpu_lane)
            self._stream = StreamRuntime(context)
        else:
            self._demand, self._eager_demand, self._stream = self.disk.runtimes
        self.lanes = self._resident, self._demand, self._stream, self._eager_demand
        self._graphs: dict[ExpertRuntime, DecodeGraphs] = {}
        self._captured: dict[ExpertRuntime, dict[int, Pass]] = {}  # by their rows
        self._verified: list[Span] = []  # of the latest step, if it had drafts
        self._pass: Pass  # the latest
        self._counter: UseCounter | None = None
        self._prompts_replay = True  # whether short ones may take a graph

    @property
    def reads_disk(self) -> bool:
        """Whether a step may wait for it, for experts or for a table's rows."""
        return self.disk is not None or bool(self._model.tables)

    def count_uses(self, whole_prompts: bool) -> UseCounter:
        """From now on. Unless `whole_prompts`, a prompt counts as it scores: by its last tokens."""
        self._inputs.whole_prompts, self._counter = whole_prompts, UseCounter(self.cache)
        return self._counter

    def dummy_run(self, shape: Shape, samplers: list[Span]) -> None:
        """Runs padding rows through every path, and samples as these one-token spans ask.

        It may write to the pool, so it is for a runner that will serve nothing.
        """
        self._inputs.write_dummy_run(shape)
        self.images.prepare_dummy_run(shape)
        for lanes in self._lanes_in_graphs(may_be_complete=True):
            self._forward(lanes, shape)
            if self._drafter is not None and self._pass.replays is not None:
                self._drafter.draft(self._pass, samplers[:1] * shape.rows, True, lanes, passes=1)
        if self.verifier is not None and shape.is_decode:
            self.verifier.catch_up([], [], self._inputs.views(shape))
        self._sampler.dummy_run(self._hidden, samplers[: shape.rows])
        for sequel in self._sequels(self._pass):
            sequel(self._pass)

    def capture(self, sizes: list[int], may_be_complete: bool) -> None:
        self.images.prepare([])
        scores = self.cache.scores.clone()  # empty steps age them too, which would wear a profile away
        for lanes in self._lanes_in_graphs(may_be_complete):
            passes = self._captured.setdefault(lanes, {})
            self._graphs[lanes] = graphs = DecodeGraphs(partial(self._capture_forward, lanes), sizes)
            for sequel in self._sequels(passes[sizes[0]]):
                capture_sequel(
                    {n: done for n, done in passes.items() if sequel in self._sequels(done)}, sequel
                )
            for size in sizes:  # a graph's first replay uploads it, which takes time and memory
                self._inputs.write([], Shape.decode(size))
                graphs.replay(size)
                for sequel in passes[size].graphs:
                    passes[size].run(sequel)
            if self._drafter is not None:
                verified = [size for size in sizes if size <= self._verified_rows]
                self._drafter.capture(passes[sizes[0]].batch, lanes, verified)
        self.cache.scores.copy_(scores)

    def release_graphs(self) -> None:
        """NCCL cannot close while a graph holds its calls."""
        self._graphs.clear()
        if self._drafter is not None:
            self._drafter.release_graphs()
        for passes in self._captured.values():
            for done in passes.values():
                done.graphs.clear()

    def dismiss(self) -> None:
        """Tells any ranks that follow this runner that no more will come."""

    def rearrange(self, plan: StepPlan) -> None:
        if plan.revoked:
            self.cache.revoke(plan.revoked)
        pool, kernels = self.cache.pool, self._context.kernels
        pool.copy(pool.bytes, self.host_tier, plan.saves, kernels)
        pool.copy(pool.bytes, pool.bytes, plan.moves, kernels)
        pool.copy(self.host_tier, pool.bytes, plan.restores, kernels)
        if plan.granted:
            self.cache.grant(plan.granted)

    def replays_graph(self, plan: StepPlan) -> bool:
        """Whether `launch` will replay a graph, and so return at once."""
        return self._preferred_lanes(plan) in self._graphs and self._shape(plan).is_decode

    def read_ahead(self, plan: StepPlan, upcoming: Callable[[], list[Upcoming]]) -> None:
        """Has the tables' rows for the next step read while this one computes, if this one has a prompt.

        It comes before `launch`, with no step in flight. Ranks share the page cache, so one reads for all.
        """
        if self._model.tables and not all(span.decodes for span in plan.spans) and (prompts := upcoming()):
            for layer, block in self._model.spec.ngram_blocks.items():
                self._model.tables[layer].read_ahead(prompt_rows(block, prompts))

    def launch(self, plan: StepPlan, extras: Callable[[], Extras] = Extras) -> QueuedStep:
        """Comes after `rearrange`. `extras` is called once the forward pass is queued, and may wait."""
        device = self.cache.pool.device
        self._context.scratch.drop_kept()
        self.images.prepare(plan.spans)  # before other ranks are called, or they would wait for the tower
        lanes = self._choose_lanes(plan)
        if lanes is self._stream and not self._prepare_stream():
            lanes = self._demand_lanes(plan)
        drafting = self._eager_demand if lanes is self._stream and plan.draft_passes else lanes
        if drafting in (self._demand, self._eager_demand) and self._cpu_lane is not None:
            self._cpu_lane.workers.wake()
        if self.disk is not None:
            self.disk.begin_step(lanes)
        shape = self._shape(plan) if lanes in self._graphs else Shape.of(plan.spans)
        graphs = self._graphs.get(lanes) if shape.is_decode else None
        if graphs is not None:
            shape = Shape.decode(graphs.padded(shape.rows))
        self._inputs.write(plan.spans, shape)
        earlier, self._verified = self._verified, plan.spans if plan.verifies else []
        if self.verifier is not None and earlier and any(span.tokens[0] < 0 for span in plan.spans):
            self.verifier.catch_up(earlier, plan.spans, self._inputs.views(shape))
        started = Marker(device)
        with nullcontext() if self._counter is None else self._counter.step():
            if graphs is None:
                self._forward(lanes, shape)
            else:
                graphs.replay(shape.rows)
                self._pass = self._captured[lanes][shape.rows]
        samples = self._sample(plan, extras)
        streamed = (
            (self._stream.copy_times, self._stream.borrowed_bytes) if lanes is self._stream else ([], 0)
        )
        step = QueuedStep(plan, samples, download(self._context.counters), started, Marker(device), *streamed)
        if self.verifier is not None and self._pass.replays and self._verified:
            self._pass.run(self.verifier.advance_states)
        if self._drafter is not None:
            self._drafter.follow(self._pass, plan.spans, verified := bool(self._verified))
            if plan.draft_passes:
                self._drafter.draft(self._pass, plan.spans, verified, drafting, plan.draft_passes)
        return step

    def drafts(self, span: Span) -> list[int]:
        """Of a span that is being launched."""
        drafts = span.tokens[1:]
        return self._drafter.read(drafts) if self._drafter is not None and drafts[0] < 0 else drafts

    def finish(self, launch: QueuedStep) -> list[int]:
        """Waits for a step, and gives its counters. After a stall it has computed nothing of use."""
        launch.ended.wait()
        for table in self._model.tables.values():
            table.check()
        counters = launch.counters.tolist()
        if self._cpu_lane is not None and not counters[Counters.CPU_STALLED]:
            self._cpu_lane.review(counters)
        return counters

    def recover(self) -> None:
        """From a stall of any rank's CPU lane or disk, once no step is queued."""
        self._await_drafts()
        if self.disk is not None:
            self.disk.recover()
        self._context.counters[Counters.CPU_STALLED].zero_()
        if self._cpu_lane is not None:
            self._cpu_lane.suspend()
        if self._model.tables:  # on a slow disk, a prompt's rows would be late for a graph every time
            self._prompts_replay = False

    def rest(self) -> bool:
        """Uses a moment in which no step is queued. Returns whether there is more to do."""
        self.stop_polling()
        if self.cache.maybe_empty:
            self.cache.fill_empty(_IDLE_FILL_BYTES)
            Marker(self.cache.pool.device).wait()
        if self.cache.maybe_empty:
            return True
        return isinstance(self.cache, DiskCache) and self.cache.fill_store(_IDLE_FILL_BYTES)

    def stop_polling(self) -> None:
        """Once no step is queued. The next launch wakes the threads that it needs."""
        self._await_drafts()
        if self._cpu_lane is not None:
            self._cpu_lane.workers.sleep()
        if self.disk is not None:
            self.disk.store.readers.set_awake(False)

    # The runners of several ranks extend these three.
    def _choose_lanes(self, plan: StepPlan) -> ExpertRuntime:
        return self._preferred_lanes(plan)

    def _prepare_stream(self) -> bool:
        return self._stream.prepare()

    def _sample(self, plan: StepPlan, extras: Callable[[], Extras]) -> Samples:
        if self.verifier is not None and self._verified:
            return self.verifier.sample(self._pass, self._hidden, plan.spans, extras())
        return self._sampler.sample(self._hidden, plan.spans, extras())

    def _await_drafts(self) -> None:
        """They are made after their step has ended."""
        if self._drafter is not None:
            self._drafter.wait()

    def _sequels(self, done: Pass) -> list[Sequel]:
        """All that may follow a pass."""
        sequels: list[Sequel] = [] if self._drafter is None else [self._drafter.write_kv]
        if self.verifier is not None and done.replays is not None:
            sequels += [self.verifier.accept, *[self.verifier.advance_states] * bool(done.replays)]
        return sequels

    def _shape(self, plan: StepPlan) -> Shape:
        rows = max((graphs.sizes[-1] for graphs in self._graphs.values()), default=0)
        return Shape.of(plan.spans, rows if self._prompts_replay else 0)

    def _lanes_in_graphs(self, may_be_complete: bool) -> Iterator[ExpertRuntime]:
        if may_be_complete:
            yield self._resident
        if self.cache.store.experts:
            yield self._demand

    def _preferred_lanes(self, plan: StepPlan) -> ExpertRuntime:
        if self.cache.complete:
            return self._resident
        streams = plan.streams if self._loading == "auto" else self._loading == "stream"
        return self._stream if streams else self._demand_lanes(plan)

    def _demand_lanes(self, plan: StepPlan) -> ExpertRuntime:
        if self.disk is None:
            return self._demand
        shape = self._shape(plan)
        return (
            self._demand if shape.is_decode and self.disk.device_may_ask(shape.rows) else self._eager_demand
        )

    def _capture_forward(self, lanes: ExpertRuntime, shape: Shape) -> None:
        self._forward(lanes, shape)
        self._captured[lanes][shape.rows] = self._pass

    def _forward(self, lanes: ExpertRuntime, shape: Shape) -> None:
        context = self._context
        if self._adaptive:
            self.cache.age()
        lanes.begin(shape.rows)
        context.scratch.drop_kept()
        may_verify = self.verifier is not None and shape.is_decode and shape.rows <= self._verified_rows
        tokens, sequences, rounds = self._inputs.views(shape)
        sampled, kv, states = self._sampler.sampled, self._kv, self._states
        batch = Batch(
            self.images.add_to(tokens),
            sequences,
            sampled,
            kv,
            states,
            rounds,
            lanes,
            context.kernels,
            context.scratch,
            self._model.linear,
            context.counters,
            self._peers,
            prompts=() if shape.is_decode else self._inputs.prompts,  # a capture follows any write
            images=self.images.rows,
            replays=[] if may_verify else None,
        )
        with context.scratch.scope():
            left = self._model.forward(batch, self._hidden[: shape.rows])
        lanes.end()
        self._pass = Pass.after(batch, left)
