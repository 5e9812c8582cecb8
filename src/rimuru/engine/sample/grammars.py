"""Structured outputs: llguidance's grammars, compiled beside the step loop, and followed token by token."""

import json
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
from rimuru.errors import RequestError
from rimuru.records import FAILED_GRAMMAR, INVALID_GRAMMAR
from rimuru.sampling import StructuredOutputsParams
from rimuru.text.grammar import quoted
from rimuru.text.tokenizer import Tokenizer

_THREADS = 4
_CACHED = 32
# Every request waits for a mask, so a reply's masks may take this much CPU time: at first, and per token.
_GRACE_SECONDS, _TOKEN_SECONDS = 1.0, 0.02
# Left unbounded, a small model may pad its JSON until `max_tokens`.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
# llguidance would otherwise spell out whatever the grammar forces, and `(a{9999}){9999}` forces a lot.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class GrammarState:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, after_tokens: list[int]) -> None:
        self._matcher = matcher
        self._awaited = deque(after_tokens)  # empty once the grammar applies
        self._recent: deque[int] = deque(maxlen=len(after_tokens))
        self._seconds_left = _GRACE_SECONDS
        self._mask = matcher.compute_bitmask()

    @property
    def mask(self) -> bytes | None:
        """A bit for each token that may come next, lowest first. None while the reply is still free."""
        return None if self._awaited else self._mask

    def accept(self, token: int) -> None:
        if self._awaited:
            self._recent.append(token)
            if self._recent == self._awaited:
                self._awaited.clear()
            return
        started = time.thread_time()
        self._matcher.consume_token(token)
        self._mask = self._matcher.compute_bitmask()
        self._seconds_left += _TOKEN_SECONDS - (time.thread_time() - started)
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
        self._compilations: dict[str, _Compilation] = {}  # the least recently used first

    def submit(self, form: StructuredOutputsParams) -> Future[GrammarState]:
        """The future raises `RequestError` if the grammar does not compile."""
        if isinstance(self._tokenizer, str):
            raise RequestError(
                f"Structured outputs do not work with this model's tokenizer ({self._tokenizer[:200]}): "
                "leave them out",
                param="structured_outputs",
            )
        compilation = self._compilation(self._tokenizer, form)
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
        self._compilations.clear()

    def _compilation(self, tokenizer: LLTokenizer, form: StructuredOutputsParams) -> _Compilation:
        key = repr((form.json, form.regex, form.choice, form.grammar))
        compilation = self._compilations.pop(key, None)
        if compilation is None or compilation.is_lost():
            compilation = _Compilation(self._threads.submit(_compile, tokenizer, form))
        self._compilations[key] = compilation
        if len(self._compilations) > _CACHED:
            del self._compilations[next(iter(self._compilations))]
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
    if form.grammar is not None:
        return form.grammar.removeprefix("\N{BYTE ORDER MARK}")
    if form.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, form.choice))}"
    if form.regex is not None:
        return json.loads(LLMatcher.grammar_from_regex(form.regex))["grammars"][0]["lark_grammar"]
    wrapped = LLMatcher.grammar_from_json_schema(form.json or {"type": "object"}, _JSON_OPTIONS)  # type: ignore[arg-type]
    return f"start: %json {json.dumps(json.loads(wrapped)['grammars'][0]['json_schema'])}"


def _compile(tokenizer: LLTokenizer, form: StructuredOutputsParams) -> LLMatcher | str:
    """A matcher at its start, or why there is none."""
    lark = _lark(form) + _NO_FORCING
    trial = subprocess.run(
        [sys.executable, "-P", grammar_trial.__file__],
        input=lark.encode(),
        capture_output=True,
        start_new_session=True,  # out of Ctrl-C's reach
    )
    if trial.returncode > 0:
        raise OSError(f"the compiler did not start: {trial.stderr.decode(errors='replace')[-200:]}")
    if trial.returncode < 0:
        return f"it nests too deeply, or takes over {grammar_trial.CPU_SECONDS} seconds"
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    return matcher.get_error() or matcher


def _tokenizer_json(folder: Path) -> str:
    if not (folder / TOKENIZER).is_file():
        return Tokenizer(folder).vocabulary.backend.to_str()
    content = json.loads((folder / TOKENIZER).read_bytes())
    return json.dumps(content | {"padding": None, "truncation": None})


def _error(what: str, cause: str, code: str) -> RequestError:
    return RequestError(
        f"The structured output's grammar {what} ({cause.strip()[:500]}): correct or simplify it",
        param="structured_outputs",
        code=code,
    )
