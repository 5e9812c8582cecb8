"""The offline API: the engine in the caller's own process, with vLLM's method names."""

import dataclasses
import itertools
import logging
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from tqdm import tqdm

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.config import EngineConfig
from rimuru.engine.factory import open_engine
from rimuru.engine.interface import SteppingEngine
from rimuru.errors import EngineError, RequestError, StartupError
from rimuru.llm.outputs import CompletionOutput, RequestOutput, prompt_tables
from rimuru.records import INVALID_GRAMMAR, Logprobs, Refused, TokenEvent
from rimuru.sampling import SamplingParams, refusal
from rimuru.text.prompts import Prompt, Prompter, split_batch
from rimuru.text.reply import Piece, Reply
from rimuru.text.tokenizer import Tokenizer
from rimuru.utils.units import parse_size

logger = logging.getLogger(__name__)

PromptInput = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass
class _Request:
    """One choice."""

    prompt: Prompt
    params: SamplingParams
    reply: Reply
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    error: str | None = None


class LLM:
    """A loaded model. Calls from several threads take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the fields of `EngineConfig`. A size is bytes, or a string such as "24GiB"."""
        config = _config(settings)
        source = open_model(os.fspath(model), revision, hf_overrides)
        self._tokenizer = Tokenizer(source.tokenizer_folder())
        self._defaults = read_sampling_defaults(source.tokenizer_folder()).fields
        with _own_torch_state():
            engine = open_engine(source, config)
        self._engine: SteppingEngine | None = engine
        if config.tensor_parallel_size > 1:
            weakref.finalize(self, engine.close)  # the other ranks must not outlive an LLM that is dropped
        self._prompter = Prompter(self._tokenizer, engine.limits)
        self._ids = map(str, itertools.count())
        self._turn = threading.RLock()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Every prompt is checked before any is run."""
        checked = _check_each(
            "Prompt", lambda each: self._prompter.completion(_unwrap(each)), split_batch(prompts)
        )
        return self._run(checked, self._params(sampling_params, len(checked)), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One result for each conversation, in order."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[object] = messages if is_batch else [messages]
        params = self._params(sampling_params, len(conversations))

        def prompt(index: int) -> Prompt:
            form = params[index].structured_outputs
            return self._prompter.chat(conversations[index], chat_template_kwargs or {}, form)

        return self._run(_check_each("Conversation", prompt, range(len(params))), params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's, which apply to a call that gives none."""
        return SamplingParams(**self._defaults)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self._tokenizer.pretrained

    def sleep(self, level: int = 1) -> None:
        """Gives the GPU's memory back until `wake_up` or the next request. Needs `enable_sleep_mode`."""
        if level not in (1, 2):
            raise RequestError(f"level is {level!r}: use 1, or 2 to keep no weights in RAM", param="level")
        with self._turn, _own_torch_state(), _interrupt_deferred():
            self._open_engine().sleep(level, lambda _: None)  # no request is open between calls

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Weights and caches share one pool, so all of it wakes whatever the `tags`."""
        with self._turn, _own_torch_state(), _interrupt_deferred():
            self._open_engine().wake_up()

    def close(self) -> None:
        """Gives back the model's memory."""
        with self._turn:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> SteppingEngine:
        if self._engine is None:
            raise EngineError("This LLM is closed, or its engine has failed: make a new one")
        return self._engine

    def _params(self, given: ParamsInput, count: int) -> list[SamplingParams]:
        return _params_for_each(self.get_default_sampling_params() if given is None else given, count)

    def _run(self, prompts: list[Prompt], given: list[SamplingParams], use_tqdm: bool) -> list[RequestOutput]:
        with self._turn, _own_torch_state():
            self.wake_up()
            choices: dict[str, list[_Request]] = {}
            for prompt, params in zip(prompts, given, strict=True):
                self._prompter.check(params)
                choices[next(self._ids)] = [
                    _Request(prompt, choice, Reply(self._tokenizer.vocabulary, prompt, choice))
                    for choice in map(prompt.ending(params).for_choice, range(params.n))
                ]
            requests = {f"{key}.{i}": each for key in choices for i, each in enumerate(choices[key])}
            with tqdm(total=len(requests), desc="Generating", unit="reply", disable=not use_tqdm) as progress:
                self._complete(self._open_engine(), requests, progress)
        return [self._output(request_id, each) for request_id, each in choices.items()]

    def _complete(self, engine: SteppingEngine, requests: dict[str, _Request], progress: tqdm) -> None:
        """However this ends, the engine is left with none of these requests."""
        unfinished: set[str] = set()
        try:
            for request_id, request in requests.items():
                with _interrupt_deferred():
                    engine.add(request_id, request.prompt.tokens, request.params)
                    unfinished.add(request_id)
            while unfinished:
                with _interrupt_deferred():
                    for event in self._step(engine):
                        if event.request_id in unfinished and _take(
                            event, requests[event.request_id], engine
                        ):
                            unfinished.remove(event.request_id)
                            progress.update()
        finally:
            if self._engine is not None:
                with _interrupt_deferred():
                    for request_id in unfinished:
                        engine.abort(request_id)

    def _step(self, engine: SteppingEngine) -> list[TokenEvent | Refused]:
        updates: list[list[TokenEvent] | Refused] = []
        try:
            engine.step(updates.append)
        except BaseException:
            self.close()  # a step that was cut short leaves the engine in no known state
            raise
        return [event for update in updates for event in (update if isinstance(update, list) else [update])]

    def _output(self, request_id: str, choices: list[_Request]) -> RequestOutput:
        first, vocabulary = choices[0], self._tokenizer.vocabulary
        scored = first.prompt_logprobs
        return RequestOutput(
            request_id,
            first.prompt.text,
            first.prompt.tokens,
            [
                CompletionOutput.from_pieces(index, choice.pieces, _stop_reason(choice), vocabulary)
                for index, choice in enumerate(choices)
            ],
            num_cached_tokens=first.cached_tokens,
            prompt_logprobs=None
            if scored is None
            else prompt_tables(first.prompt.tokens, scored, vocabulary),
        )


def _stop_reason(request: _Request) -> str | int | None:
    if request.error is not None:
        return request.error
    last = request.pieces[-1]
    by_token = last.finish_reason == "stop" and last.token in (request.params.stop_token_ids or ())
    return request.reply.stop_string or (
        last.token if by_token and last.token != request.prompt.end_of_turn else None
    )


def _take(event: TokenEvent | Refused, request: _Request, engine: SteppingEngine) -> bool:
    """Returns whether the request has finished."""
    if isinstance(event, Refused):
        if event.code == INVALID_GRAMMAR:
            raise RequestError(event.message, event.param, event.code)
        logger.warning("Reply %s ended with an error: %s", event.request_id, event.message)
        request.error = event.message
        return True
    request.prompt_logprobs = request.prompt_logprobs or event.prompt_logprobs
    piece = request.reply.add(event)
    request.pieces.append(piece)
    request.cached_tokens = event.cached_tokens
    if piece.finish_reason and not event.finish_reason:
        engine.abort(event.request_id)
    if piece.finish_reason == "stop" and request.reply.verifier:
        try:
            request.reply.verifier.verify()
        except RequestError as error:
            request.pieces[-1] = piece._replace(finish_reason=None)
            return _take(Refused(event.request_id, str(error), error.param, error.code), request, engine)
    return piece.finish_reason is not None


def _config(settings: dict[str, Any]) -> EngineConfig:
    known = [field.name for field in dataclasses.fields(EngineConfig)]
    for name, value in settings.items():
        if name not in known:
            raise StartupError(
                f"LLM has no setting {name!r}: it takes revision, hf_overrides, {', '.join(known)}"
            )
        if name.endswith("_memory") and isinstance(value, str):
            try:
                settings[name] = parse_size(value)
            except ValueError as error:
                raise StartupError(f"{name}: {error}") from None
    return EngineConfig(**settings)


def _check_each(noun: str, check: Callable[[Any], Prompt], inputs: Sequence[object]) -> list[Prompt]:
    prompts: list[Prompt] = []
    try:
        for each in inputs:
            prompts.append(check(each))
    except RequestError as error:
        if len(inputs) > 1:
            error.args = (f"{noun} at index {len(prompts)}: {error}",)
        raise
    return prompts


def _unwrap(prompt: object) -> object:
    if not isinstance(prompt, Mapping):
        return prompt
    if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
        raise refusal("prompt", prompt, 'either {"prompt": text} or {"prompt_token_ids": ids}')
    return next(iter(prompt.values()))


def _params_for_each(given: SamplingParams | Sequence[SamplingParams], count: int) -> list[SamplingParams]:
    """Copies, which checks again any field that was assigned after construction."""
    each = list(given) if isinstance(given, Sequence) else [given] * count
    if len(each) != count or not all(isinstance(params, SamplingParams) for params in each):
        raise refusal(
            "sampling_params", given, f"one SamplingParams, or a list of {count}, one for each prompt"
        )
    return [dataclasses.replace(params) for params in each]


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """The engine's tensors outlive a call, so none may depend on the modes that the caller has set."""
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # entering a device slows every torch call
            modes.enter_context(torch.device("cpu"))
        modes.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds Ctrl-C until the block ends, so that it never lands inside the engine. A second one does."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held = []

    def hold(number: int, _frame: object) -> None:
        held.append(number)
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        signal.raise_signal(signal.SIGINT)
