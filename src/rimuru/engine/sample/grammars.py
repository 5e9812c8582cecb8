"""Structured outputs: llguidance's grammars, compiled beside the step loop, and followed token by token."""

import copy
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rimuru.checkpoint.file_names import TOKENIZER
from rimuru.checkpoint.source import ModelSource
from rimuru.engine.sample import grammar_trial
from rimuru.errors import EngineError, RequestError
from rimuru.records import FAILED_GRAMMAR, INVALID_GRAMMAR
from rimuru.sampling import StructuredOutputsParams, WrittenGrammar
from rimuru.text.structured.lark import lark_of
from rimuru.text.syntax import DSML
from rimuru.text.tokenizer import Tokenizer
from rimuru.utils.lru import SizedCache

logger = logging.getLogger(__name__)

_THREADS = 4
_CACHED = 32
# A reply's masks may take this much CPU time: at first, and per token.
_GRACE_SECONDS, _TOKEN_SECONDS = 1.0, 0.02
_TRIAL_SECONDS = 60  # by the clock, for a trial that has been stopped or starved
# How a grammar itself ends its trial: by the stack, by memory and by time. Any other signal is an accident.
_VERDICTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGXCPU)
_LIMITS = LLParserLimits(verbose_errors=False)
# For schemas and tools, whose sizes have stated limits. An optional property takes four items.
_WIDE_LIMITS = LLParserLimits(
    max_items_in_row=10_000, step_max_items=500_000, initial_lexer_fuel=10_000_000, verbose_errors=False
)
# llguidance would otherwise spell out whatever the grammar forces, and `(a{9999}){9999}` forces a lot.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class GrammarState:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, after_tokens: list[int]) -> None:
        self._matcher = matcher
        self.awaited = deque(after_tokens)  # empty once the grammar applies
        self._recent: deque[int] = deque(maxlen=len(after_tokens))
        self._seconds_left = _GRACE_SECONDS
        self.mask = matcher.compute_bitmask()  # a bit for each token that it takes next, lowest first
        self.seconds = 0.0  # that a mask has lately taken

    def fork(self) -> "GrammarState":
        other = copy.copy(self)
        other.awaited, other._recent = self.awaited.copy(), self._recent.copy()
        other._matcher = self._matcher.deep_copy()
        return other

    def accept(self, token: int) -> None:
        if self.awaited:
            self._recent.append(token)
            if self._recent == self.awaited:
                self.awaited.clear()
            return
        started = time.thread_time()
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()
        seconds = time.thread_time() - started
        self.seconds += (seconds - self.seconds) / 4 if self.seconds else seconds
        self._seconds_left += _TOKEN_SECONDS - seconds
        if self._matcher.is_error() or self._seconds_left < 0:
            cause = self._matcher.get_error() or "it takes too long for each token"
            raise _error("could not be followed to the reply's end", cause, FAILED_GRAMMAR)
        self._seconds_left = min(self._seconds_left, _GRACE_SECONDS)


@dataclass
class _Compilation:
    """Shared by the requests with one grammar, so that a request's choices cannot take every thread."""

    result: Future[LLMatcher | str]
    requests: int = 0

    def leave(self, grammar: Future[GrammarState]) -> None:
        if grammar.cancelled():
            self.requests -= 1
            if not self.requests:
                self.result.cancel()

    def is_lost(self) -> bool:
        return self.result.cancelled() or (self.result.done() and self.result.exception() is not None)


class Compiler:
    """Submit and cancel from one thread."""

    def __init__(self, source: ModelSource, vocab_size: int, end_tokens: frozenset[int]) -> None:
        """Reads the vocabulary now, because llguidance holds the GIL for all of that."""
        self._tokenizer: LLTokenizer | str
        try:
            text = _tokenizer_json(source.tokenizer_folder())
            self._tokenizer = LLTokenizer(text, n_vocab=vocab_size, eos_token=sorted(end_tokens))
        except Exception as error:  # the model is still good for everything else
            self._tokenizer = str(error)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="grammar")  # never waits for a compilation
        self._compilations: SizedCache[str, _Compilation] = SizedCache(_CACHED)
        self._owner: int | None = None  # the process in which the threads began

    def tokenizer(self, param: str) -> LLTokenizer:
        """For the request's field of that name."""
        if isinstance(self._tokenizer, str):
            cause = self._tokenizer[:200]
            raise RequestError(
                f"{param} does not work with this model's tokenizer ({cause}): leave it out", param
            )
        return self._tokenizer

    def submit(self, form: StructuredOutputsParams, salt: str | None) -> Future[GrammarState]:
        """The future raises `RequestError` if the grammar does not compile.

        Only requests with one `salt` share a compilation, since a hit shows in a reply's timing.
        """
        self._owner = self._owner or os.getpid()
        if self._owner != os.getpid():
            raise EngineError(
                "This process was forked after its LLM had compiled a grammar, and lacks the threads for "
                "another: make the LLM after the fork, or start processes with the method 'spawn'"
            )
        compilation = self._compilation(self.tokenizer("structured_outputs"), form, salt)
        compilation.requests += 1
        grammar: Future[GrammarState] = Future()
        grammar.add_done_callback(compilation.leave)

        def hand_over(compiled: Future[LLMatcher | str]) -> None:
            with suppress(RuntimeError):  # the compiler has been closed
                self._copier.submit(_start, grammar, compiled, form.after_tokens or [])

        compilation.result.add_done_callback(hand_over)
        return grammar

    def close(self) -> None:
        for threads in (self._copier, self._threads):
            threads.shutdown(wait=False, cancel_futures=True)
        self._compilations = SizedCache(_CACHED)

    def _compilation(
        self, tokenizer: LLTokenizer, form: StructuredOutputsParams, salt: str | None
    ) -> _Compilation:
        key = repr((salt, form.json, form.regex, form.choice, form.grammar, form.strict, form.written))
        compilation = self._compilations.get(key)
        if compilation is None or compilation.is_lost():
            compilation = _Compilation(self._threads.submit(_compile, tokenizer, form))
            self._compilations.put(key, compilation, size=1)
        return compilation


def _start(grammar: Future[GrammarState], compiled: Future[LLMatcher | str], after_tokens: list[int]) -> None:
    if not grammar.set_running_or_notify_cancel():
        return
    try:
        matcher = compiled.result()
        if isinstance(matcher, str):
            raise ValueError(matcher)
        grammar.set_result(GrammarState(matcher.deep_copy(), after_tokens))
    except BaseException as error:  # llguidance's panics are no `Exception`, and must not end the engine
        grammar.set_exception(_error("cannot be compiled", str(error), INVALID_GRAMMAR))


def _lark(form: StructuredOutputsParams) -> str:
    try:
        return lark_of(form) + _NO_FORCING
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def _compile(tokenizer: LLTokenizer, form: StructuredOutputsParams) -> LLMatcher | str:
    """A matcher at its start, or why there is none. What it raises is not remembered."""
    lark = _lark(form)
    status = _trial(lark)
    if status and status not in _VERDICTS:
        status = _trial(lark)
    if status in _VERDICTS:
        raise ValueError(f"it nests too deeply, or takes over {grammar_trial.CPU_SECONDS} seconds")
    if status:
        raise OSError(f"the compiler's process ended with status {status}, so try again before you change it")
    limits = _WIDE_LIMITS if form.json or isinstance(form, WrittenGrammar) else _LIMITS
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
    for warning in matcher.get_grammar_warnings():
        logger.warning("A grammar is compiled with a rule passed over: %s", warning[:200])
    written = tokenizer.greedy_tokenize(form.written or "")
    if not matcher.is_error() and matcher.try_consume_tokens(written) < len(written):
        return "the message to be continued does not begin in that form"
    matcher.compute_bitmask()
    return matcher.get_error() or matcher


def _trial(lark: str) -> int:
    command = [sys.executable, "-P", grammar_trial.__file__]
    # A session of its own is out of Ctrl-C's reach.
    return subprocess.run(
        command,
        input=lark.encode(),
        timeout=_TRIAL_SECONDS,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ).returncode


def _tokenizer_json(folder: Path) -> str:
    path = folder / TOKENIZER
    content = json.loads(
        path.read_bytes() if path.is_file() else Tokenizer(folder).vocabulary.backend.to_str()
    )
    for token in content.get("added_tokens", ()):
        # Free text must not hold a marker, and llguidance knows those that are not special by their brackets.
        if token["content"] == DSML:
            token["special"] = True
    return json.dumps(content | {"padding": None, "truncation": None})


def _error(what: str, cause: str, code: str) -> RequestError:
    return RequestError(
        f"The structured output's grammar {what} ({cause.strip()[:500]}): correct or simplify it",
        param="structured_outputs",
        code=code,
    )
