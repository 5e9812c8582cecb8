"""How one request chooses its tokens and when it stops."""

import copy
import hashlib
import json
import reprlib
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

from rimuru.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 18  # values for one request: its prompts' tokens times (`prompt_logprobs` + 1)
MAX_BIASED_TOKENS = 1024
MAX_TEMPERATURE = 100
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_GRAMMAR_BYTES = 1 << 19  # of a schema, a regex, a grammar, or all choices together
MAX_GRAMMAR_CHOICES = 4096
MAX_AFTER_TOKENS = 32
MAX_ALLOWED_TOKENS = 1 << 18
MAX_SALT_LENGTH = 1024

_INT32_MAX = (1 << 31) - 1
_INT64_MAX = (1 << 63) - 1


class Origin(NamedTuple):
    """Whose request it is. The engine is shared between keys, then between their users, then batches."""

    key: str = ""  # its name
    user: str = ""
    batch: int = 0  # tells apart the HTTP requests that ask for many replies


_NO_ORIGIN = Origin()


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must take: exactly one of the first five fields.

    Types and sizes are checked when it is made. Whether it compiles is known only to the engine.
    """

    json: str | dict[str, Any] | None = None  # a JSON schema; kept as text
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in GBNF, or in llguidance's Lark form
    strict: bool = True  # if not, a schema's rules that no grammar can hold are passed over, and not refused
    after_tokens: list[int] | None = None  # the reply is free until it has generated this sequence
    written: str | None = None  # the start of the text, where the prompt holds it already

    def __post_init__(self) -> None:
        if self.json_object is not None and not isinstance(self.json_object, bool):
            raise refusal("structured_outputs.json_object", self.json_object, "true or false")
        forms = ("json", "json_object", "regex", "choice", "grammar")
        given = [name for name in forms if getattr(self, name) is not None]
        if self.json_object is False:
            given.remove("json_object")
        if len(given) != 1:
            raise refusal("structured_outputs", given, f"exactly one of {', '.join(forms)}")
        name, value = f"structured_outputs.{given[0]}", getattr(self, given[0])
        if self.json is not None:
            self.json = _schema_text(name, value)
        elif self.choice is not None:
            self.choice = _short_list(name, value, MAX_GRAMMAR_CHOICES, "strings")
            if not self.choice or not all(isinstance(each, str) for each in self.choice):
                raise refusal(name, value, f"a list of 1 to {MAX_GRAMMAR_CHOICES} strings")
            _check_grammar_text(name, "".join(self.choice))
        elif not self.json_object and not isinstance(self, WrittenGrammar):
            _check_grammar_text(name, value)
        if not isinstance(self.strict, bool):
            raise refusal("structured_outputs.strict", self.strict, "true or false")
        if self.written is not None:
            _check_grammar_text("structured_outputs.written", self.written)
        if self.after_tokens is not None:
            name = "structured_outputs.after_tokens"
            self.after_tokens = _token_ids(name, self.after_tokens, MAX_AFTER_TOKENS) or None

    @property
    def strict_schema(self) -> str | None:
        """Of the reply's text."""
        return self.json if self.strict and isinstance(self.json, str) else None

    @property
    def characters(self) -> int:
        texts = (self.json, self.regex, self.grammar, self.written, *(self.choice or ()))
        return sum(len(text) for text in texts if text)


@dataclass(kw_only=True)
class WrittenGrammar(StructuredOutputsParams):
    """One that Rimuru wrote for a conversation, with the strict schemas that the reply is checked against."""

    answer: str | None
    arguments: dict[str, str]  # by the tool's name
    needs_call: bool

    @property
    def strict_schema(self) -> str | None:
        return self.answer


@dataclass(kw_only=True)
class SamplingParams:
    """Checked when made: a value out of range raises `RequestError`."""

    n: int = 1  # choices. The engine takes one at a time: see `for_choice`
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token; -1 is read as 0
    min_p: float = 0.0  # drops tokens less likely than this share of the likeliest
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one the prompt's too
    logit_bias: dict[int, float] | None = None  # an id may be given in decimal text, as JSON has it
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # a ceiling; None runs to the context limit
    min_tokens: int = 0  # no end token, stop token or stop string ends a reply before it has this many
    logprobs: int | None = None  # how many alternatives come with each token's own log-probability
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: list[int] | None = None  # no other token is drawn, not even an end token
    thinking_token_budget: int | None = None  # reasoning is closed after this many tokens; -1 is read as None
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    priority: int = 0  # among the requests of one key, the lower goes first
    origin: Origin = _NO_ORIGIN  # the server sets it
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps the prompt's end; -1 keeps what fits beside the reply
    # vLLM's. They are taken only where they would change no token.
    best_of: InitVar[int | None] = None
    bad_words: InitVar[list[str] | None] = None
    detokenize: InitVar[bool] = True
    spaces_between_special_tokens: InitVar[bool] = True

    def __post_init__(
        self, best_of: object, bad_words: object, detokenize: object, spaces_between_special_tokens: object
    ) -> None:
        if best_of not in (None, 1, self.n):
            raise refusal("best_of", best_of, "the value of n, or leave it out")
        if bad_words:
            raise refusal("bad_words", bad_words, "logit_bias or structured_outputs to keep words out")
        self.truncate_prompt_tokens = check_truncation(self.truncate_prompt_tokens)
        self.n = whole_number("n", self.n, 1, MAX_CHOICES)
        self.temperature = _number("temperature", self.temperature, 0, MAX_TEMPERATURE)
        self.top_p = _number("top_p", self.top_p, 0, 1, above=True)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias) or None
        self.top_k = max(whole_number("top_k", self.top_k, -1, _INT32_MAX), 0)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, -(1 << 63), (1 << 64) - 1)
        if self.max_tokens is not None:
            self.max_tokens = check_max_tokens("max_tokens", self.max_tokens)
        self.min_tokens = whole_number("min_tokens", self.min_tokens, 0, self.max_tokens or _INT64_MAX)
        if self.logprobs is not None:
            self.logprobs = whole_number("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = whole_number("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise refusal("structured_outputs", self.structured_outputs, "a StructuredOutputsParams")
            self.structured_outputs = replace(self.structured_outputs)  # checks what was assigned since
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise refusal(name, getattr(self, name), "true or false")
        if self.stop_token_ids is not None:
            self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS)
        if self.allowed_token_ids is not None:
            name = "allowed_token_ids"
            self.allowed_token_ids = _token_ids(name, self.allowed_token_ids, MAX_ALLOWED_TOKENS)
            if not self.allowed_token_ids:
                raise refusal(name, [], "at least one token id")
        if self.thinking_token_budget is not None:
            budget = whole_number("thinking_token_budget", self.thinking_token_budget, -1, _INT64_MAX)
            self.thinking_token_budget = None if budget < 0 else budget
        self.priority = whole_number("priority", self.priority, -_INT64_MAX - 1, _INT64_MAX)
        if not isinstance(self.origin, Origin):
            raise refusal("origin", self.origin, "its default")
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and 1 <= len(salt) <= MAX_SALT_LENGTH):
            raise refusal("cache_salt", salt, f"a string of 1 to {MAX_SALT_LENGTH} characters")
        if self.stop is not None and not isinstance(self.stop, str):
            self.stop = _short_list("stop", self.stop, MAX_STOP_STRINGS, "strings")
        for stop in self.stop_strings:
            if not isinstance(stop, str) or not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise refusal("stop", stop, f"strings of 1 to {MAX_STOP_LENGTH} characters")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def for_choice(self, index: int) -> Self:
        """The settings of one of the `n` choices.

        The first keeps the seed, and alone asks for the prompt's logprobs, which are the same for all.
        """
        choice = copy.copy(self)
        choice.n = 1
        if index:
            choice.prompt_logprobs = None
        if index and self.seed is not None:
            digest = hashlib.blake2b(f"{self.seed} choice {index}".encode(), digest_size=8).digest()
            choice.seed = int.from_bytes(digest)
        return choice

    def check_tokens(self, vocab_size: int) -> None:
        """Refuses ids that the model lacks."""
        for name, tokens in (
            ("stop_token_ids", self.stop_token_ids),
            ("logit_bias", self.logit_bias),
            ("allowed_token_ids", self.allowed_token_ids),
            (
                "structured_outputs.after_tokens",
                self.structured_outputs and self.structured_outputs.after_tokens,
            ),
        ):
            if tokens and max(tokens) >= vocab_size:
                raise refusal(name, max(tokens), f"this model's ids, from 0 to {vocab_size - 1}")

    def check_prompt_length(self, length: int) -> None:
        if self.prompt_logprobs is not None and length * (self.prompt_logprobs + 1) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"{length} prompt tokens with {self.prompt_logprobs} alternatives each make more than "
                f"{MAX_PROMPT_LOGPROBS} logprobs: ask for fewer alternatives or choices, or send less",
                param="prompt_logprobs",
            )


def refusal(name: str, value: object, wanted: str) -> RequestError:
    """The error for a field with an unusable value, which is quoted briefly however large it is."""
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python does not print integers of thousands of digits
        shown = "so large a number"
    return RequestError(f"{name} cannot take {shown}: use {wanted}", param=name)


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 1 << 53:
        value = int(value)  # JSON does not tell 20.0 from 20
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(name, value, f"a whole number from {low} to {high}")
    return int(value)


def check_max_tokens(name: str, value: object) -> int:
    return whole_number(name, value, 1, _INT64_MAX)


def check_truncation(value: object) -> int | None:
    if value is None:
        return None
    return -1 if value == -1 else whole_number("truncate_prompt_tokens", value, 1, 1 << 62)


def _number(name: str, value: Any, low: float, high: float, above: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high) or (above and value == low):
        raise refusal(name, value, f"a number {'above' if above else 'from'} {low} up to {high}")
    return float(value)


def _short_list(name: str, value: object, most: int, items: str) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise refusal(name, value, f"a list of at most {most} {items}")
    return list(value)


def _token_ids(name: str, value: object, most: int) -> list[int]:
    return [whole_number(name, token, 0, _INT32_MAX) for token in _short_list(name, value, most, "token ids")]


def _logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        raise refusal("logit_bias", value, f"a map from at most {MAX_BIASED_TOKENS} token ids to numbers")
    biases = {}
    for key, bias in value.items():
        is_decimal = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) <= 10
        token = whole_number("logit_bias", int(key) if is_decimal else key, 0, _INT32_MAX)
        if token in biases:
            raise refusal("logit_bias", key, "each token id once")
        biases[token] = _number("logit_bias", bias, -100, 100)
    return biases


def _schema_text(name: str, schema: object) -> str:
    try:
        if isinstance(schema, str):
            _check_grammar_text(name, schema)
            schema = json.loads(schema.removeprefix("\N{BYTE ORDER MARK}"))
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError):
        raise refusal(name, schema, "a JSON schema") from None
    if not isinstance(schema, dict):
        raise refusal(name, schema, "a JSON schema, which is an object")
    _check_grammar_text(name, text)
    return text


def _check_grammar_text(name: str, text: object) -> None:
    try:
        fits = isinstance(text, str) and len(text.encode()) <= MAX_GRAMMAR_BYTES
    except UnicodeEncodeError:
        fits = False
    if not fits:
        raise refusal(name, text, f"valid Unicode text of at most {MAX_GRAMMAR_BYTES >> 10} KiB")
