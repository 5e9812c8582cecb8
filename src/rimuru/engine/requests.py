"""What the engine keeps about requests besides the scheduler's token counts and pages."""

import copy
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

from rimuru.engine.interface import Emit
from rimuru.engine.sample.grammars import Compiler, GrammarState
from rimuru.engine.sample.logits_processors import LogitsProcessor
from rimuru.engine.sample.logprobs import PromptScores
from rimuru.engine.sample.pacing import Pacer
from rimuru.engine.sample.sampler import Extras, Samples
from rimuru.engine.sample.thinking import ThinkingBudget
from rimuru.errors import RequestError
from rimuru.images import PromptImage, check_images
from rimuru.records import MODEL_FAULT, Limits, Refused, TokenEvent
from rimuru.sampling import SamplingParams, refusal
from rimuru.scheduler.plan import Span, StepPlan
from rimuru.scheduler.request import check_prompt
from rimuru.scheduler.scheduler import Scheduler

_PAUSE_SECONDS = 0.002  # while there is nothing to do but wait for a grammar
_NON_FINITE = (
    "The model's logits for this request are not finite. In float16 that is an overflow: "
    "start with --dtype bfloat16. In any other type, check the checkpoint's weights"
)


class _Arrival(NamedTuple):
    prompt: Sequence[int]
    params: SamplingParams
    seed: int
    images: tuple[PromptImage, ...]


@dataclass(slots=True)
class _Opening:
    """Kept until a request's first token."""

    scores: PromptScores | None
    started: float | None = None


class Requests:
    """A request reaches the scheduler once its grammar, if it has one, is compiled."""

    def __init__(
        self,
        scheduler: Scheduler,
        compiler: Compiler,
        limits: Limits,
        end_tokens: frozenset[int],
        seed: int | None,
    ) -> None:
        self._scheduler, self._compiler, self._limits = scheduler, compiler, limits
        self._end_tokens, self._seeds = end_tokens, random.Random(seed)
        self._is_seeded = seed is not None
        self._live: set[str] = set()
        self._compiling: dict[str, tuple[_Arrival, Future[GrammarState]]] = {}
        self._openings: dict[str, _Opening] = {}
        self._pacer = Pacer()
        self._processors = self._pacer.processors

    @property
    def num_compiling(self) -> int:
        return len(self._compiling)

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        if request_id in self._live:
            raise RequestError(f"A request with the id {request_id!r} has not ended yet: use another id")
        if params.n != 1:
            raise refusal("n", params.n, "1, and add each of `for_choice` on its own")
        check_prompt(prompt, self._limits)
        check_images(images, len(prompt), self._limits.images)
        params.check_tokens(self._limits.vocab_size)
        params.check_prompt_length(len(prompt))
        arrival = _Arrival(
            prompt, params, self._seeds.getrandbits(64) if params.seed is None else params.seed, images
        )
        if self._is_seeded and params.seed is None:  # its draws are to be repeatable too
            arrival = arrival._replace(params=copy.copy(params))
            arrival.params.seed = arrival.seed
        if params.structured_outputs is None:
            self._schedule(request_id, arrival, None)
        else:
            grammar = self._compiler.submit(params.structured_outputs, params.cache_salt)
            self._compiling[request_id] = arrival, grammar
        self._live.add(request_id)

    def abort(self, request_id: str) -> None:
        if compiling := self._compiling.pop(request_id, None):
            compiling[1].cancel()
        self._scheduler.abort(request_id)
        self._forget(request_id)

    def admit_compiled(self, emit: Emit, may_pause: bool) -> None:
        if may_pause:
            wait([future for _, future in self._compiling.values()], _PAUSE_SECONDS, FIRST_COMPLETED)
        for request_id in [key for key, (_, future) in self._compiling.items() if future.done()]:
            arrival, future = self._compiling.pop(request_id)
            try:
                self._schedule(request_id, arrival, future.result())
            except RequestError as error:
                self._fail(request_id, error, emit)

    def lagging(self, step_seconds: float, emit: Emit, may_pause: bool) -> set[str]:
        """Those that must sit out the next step, because their grammars are slow. Ask before every step."""
        running = self._scheduler.num_running
        if may_pause:
            self._pacer.wait(_PAUSE_SECONDS, running)
        for request_id, error in self._pacer.failures():
            if not isinstance(error, RequestError):
                raise error
            self._fail(request_id, error, emit)
        return self._pacer.lagging(step_seconds, running)

    def undrafted(self, step_seconds: float) -> set[str]:
        return self._pacer.undrafted(step_seconds)

    def start_over(self) -> None:
        """Steps that were not committed never will be, and nothing that was computed is trusted."""
        self._scheduler.start_over()
        self._pacer.start_over()

    def begin(self, spans: list[Span]) -> None:
        """Notes the requests that run for the first time."""
        for span in spans if self._openings else ():
            if (opening := self._openings.get(span.request_id)) and opening.started is None:
                opening.started = time.monotonic()

    def need_last_token(self, spans: list[Span]) -> bool:
        """If so, the step before must be committed before `extras` is asked for these spans."""
        return bool(self._processors) and any(s.samples and s.request_id in self._processors for s in spans)

    def extras(self, spans: list[Span], drafts: Callable[[Span], list[int]]) -> Extras:
        """`drafts` gives a span's as tokens, and may wait for them."""
        changes, prompts, after_drafts = {}, {}, {}
        for span in spans if self._processors or self._openings else ():
            if span.samples and (own := self._pacer.changes(span.request_id)):
                changes[span.request_id] = own
            if span.drafts and (processor := self._processors.get(span.request_id)):
                after_drafts[span.request_id] = processor.after_drafts(drafts(span))
            if (opening := self._openings.get(span.request_id)) and opening.scores:
                prompts[span.request_id] = opening.scores
        return Extras(changes, prompts, after_drafts)

    def commit(self, plan: StepPlan, samples: Samples, emit: Emit) -> None:
        """For a step that has ended."""
        logprobs, broken = samples.logprobs(), samples.non_finite()
        accepted = () if samples.accepted is None else samples.accepted.tolist()
        sampled = self._scheduler.commit(plan, samples.tokens.tolist(), broken, accepted)
        events, failed = [], []
        for index, request_id, token, reason, cached in sampled:
            if request_id in failed:
                continue
            plain = TokenEvent(request_id, token, logprobs.get(index), reason, cached)
            event = self._first(plain) if request_id in self._openings else plain
            if event is None or index in broken:
                failed.append(request_id)
                continue
            events.append(event)
            if reason is not None:
                self._forget(request_id)
        if events:
            emit(events)
        for request_id in failed:
            self._fail(request_id, RequestError(_NON_FINITE, code=MODEL_FAULT), emit)
        for event in events if self._processors else ():
            try:
                if event.request_id in self._processors:
                    self._pacer.accept(event.request_id, event.token)
            except RequestError as error:
                self._fail(event.request_id, error, emit)

    def _schedule(self, request_id: str, arrival: _Arrival, grammar: GrammarState | None) -> None:
        prompt, params, seed, images = arrival
        # A grammar that is complete allows nothing else, so its end token must end the reply.
        ends = self._end_tokens if grammar or not params.ignore_eos else frozenset()
        budget = processor = None
        if params.thinking_token_budget is not None:
            tokenizer = self._compiler.tokenizer("thinking_token_budget")
            budget = ThinkingBudget(tokenizer, list(prompt), params.thinking_token_budget)
        if LogitsProcessor.is_needed(params):
            processor = LogitsProcessor(list(prompt), params, ends, self._limits.vocab_size, grammar, budget)
        self._scheduler.add(request_id, prompt, params, seed, ends.union(params.stop_token_ids or ()), images)
        alternatives = params.prompt_logprobs
        scores = None if alternatives is None else PromptScores(list(prompt), alternatives)
        self._openings[request_id] = _Opening(scores)
        if processor:
            self._processors[request_id] = processor

    def _first(self, event: TokenEvent) -> TokenEvent | None:
        """Adds what only a first event has. None if the prompt's logits were not finite."""
        opening = self._openings.pop(event.request_id)
        assert opening.started is not None
        event = event._replace(prefill_seconds=time.monotonic() - opening.started)
        if opening.scores is None:
            return event
        logprobs = opening.scores.read()
        return None if logprobs is None else event._replace(prompt_logprobs=logprobs)

    def _fail(self, request_id: str, error: RequestError, emit: Emit) -> None:
        self.abort(request_id)
        emit(Refused.of(request_id, error))

    def _forget(self, request_id: str) -> None:
        self._live.discard(request_id)
        self._openings.pop(request_id, None)
        self._pacer.forget(request_id)
