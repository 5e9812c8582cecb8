"""How one request chooses its tokens and when it stops."""

import reprlib
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from rimuru.errors import RequestError

MAX_LOGPROBS = 20
MAX_TEMPERATURE = 100
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256

_INT32_MAX = (1 << 31) - 1
_INT64_MAX = (1 << 63) - 1


@dataclass(kw_only=True)
class SamplingParams:
    """Checked when made: a value out of range raises `RequestError`."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token; -1 is read as 0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # a ceiling; None runs to the context limit
    logprobs: int | None = None  # how many alternatives come with each token's own log-probability

    def __post_init__(self) -> None:
        self.temperature = _number("temperature", self.temperature, MAX_TEMPERATURE)
        self.top_p = _number("top_p", self.top_p, 1, above_zero=True)
        self.top_k = max(whole_number("top_k", self.top_k, -1, _INT32_MAX), 0)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, -(1 << 63), (1 << 64) - 1)
        if self.max_tokens is not None:
            self.max_tokens = check_max_tokens("max_tokens", self.max_tokens)
        if self.logprobs is not None:
            self.logprobs = whole_number("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if not isinstance(self.ignore_eos, bool):
            raise refusal("ignore_eos", self.ignore_eos, "true or false")
        if self.stop_token_ids is not None:
            tokens = _short_list("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS, "token ids")
            self.stop_token_ids = [whole_number("stop_token_ids", token, 0, _INT32_MAX) for token in tokens]
        if self.stop is not None and not isinstance(self.stop, str):
            self.stop = _short_list("stop", self.stop, MAX_STOP_STRINGS, "strings")
        for stop in self.stop_strings:
            if not isinstance(stop, str) or not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise refusal("stop", stop, f"strings of 1 to {MAX_STOP_LENGTH} characters")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def refusal(name: str, value: object, wanted: str) -> RequestError:
    """The error for a field with an unusable value, which is quoted briefly however large it is."""
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python does not print integers of thousands of digits
        shown = "so large a number"
    return RequestError(f"{name} cannot take {shown}: use {wanted}", param=name)


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(name, value, f"a whole number from {low} to {high}")
    return int(value)


def check_max_tokens(name: str, value: object) -> int:
    return whole_number(name, value, 1, _INT64_MAX)


def _number(name: str, value: Any, high: int, above_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= high) or (above_zero and value == 0):
        raise refusal(name, value, f"a number {'above' if above_zero else 'from'} 0 up to {high}")
    return float(value)


def _short_list(name: str, value: object, most: int, items: str) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise refusal(name, value, f"a list of at most {most} {items}")
    return list(value)
