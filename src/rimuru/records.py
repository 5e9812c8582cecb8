"""What the engine tells its callers. These records cross the process boundary, so they hold no tensors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rimuru.errors import RequestError
from rimuru.images import ImageLimits

FinishReason = Literal["stop", "length"]

HOLDERS = ("experts", "kv", "ssm", "conv", "prefix", "staging", "free")
LANES = ("resident", "fetch", "cpu", "stream")
BLOCK_TOKENS = 512  # that one of a recorded request's `blocks`, Mooncake's `hash_ids`, stands for
# Codes of `Refused`.
INVALID_GRAMMAR = "invalid_grammar"
FAILED_GRAMMAR = "grammar_failed"  # part of the way through a reply
MODEL_FAULT = "non_finite_logits"


class Logprobs(NamedTuple):
    """Taken from the model's own distribution, before any setting of the request changes it."""

    chosen: float
    rank: int  # of the chosen token, from 1
    top: list[tuple[int, float]]  # (token, log-probability), likeliest first


class TokenEvent(NamedTuple):
    """One generated token. A request's last event, and no other, has a finish reason."""

    request_id: str
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None  # "stop": this token is an end token or one of `stop_token_ids`
    cached_tokens: int = 0  # of the request's prompt: those that the prefix cache supplied
    # These two come with a request's first event only.
    # If asked for, one for each token of the prompt; None for the first, which nothing predicts.
    prompt_logprobs: list[Logprobs | None] | None = None
    prefill_seconds: float = 0.0  # since the request first ran


class Refused(NamedTuple):
    """Ends one request with an error: at once, when its grammar fails to compile, or after some tokens."""

    request_id: str
    message: str
    param: str | None
    code: str | None  # `MODEL_FAULT` where the request is not to blame, so that HTTP gives a 500

    @classmethod
    def of(cls, request_id: str, error: RequestError) -> "Refused":
        return cls(request_id, str(error), error.param, error.code)


@dataclass(frozen=True)
class Limits:
    """What a request is checked against before it is sent to the engine.

    A prompt and its reply together hold at most `min(max_model_len, pool_tokens)` tokens.
    """

    vocab_size: int
    max_model_len: int
    pool_tokens: int  # the longest request that the pool holds once experts have yielded all they can
    cached_page_tokens: int = 0  # the prefix cache keeps a prompt's whole pages; 0 if it is off
    images: ImageLimits | None = None  # None where it reads only text


class ExpertMap(NamedTuple):
    per_layer: int
    resident: bytes  # 1 or 0 for each expert, layer by layer


class DraftCounts(NamedTuple):
    spans: int  # times that a request had drafts in a step
    tokens: int  # those drafts
    accepted: tuple[int, ...]  # the right ones, by their place among their span's


@dataclass(frozen=True)
class EngineStats:
    """Gauges as they stand now, and counters since the engine became ready."""

    running: int
    waiting: int
    kv_usage: float  # KV pages in use, as a share of the most that the pool can hold
    pool_bytes: dict[str, int]  # by `HOLDERS`; sums to the pool's size
    host_tier_bytes: int  # in use
    steps: int
    preemptions: int
    expert_uses: dict[str, int]  # by `LANES`; an expert counts once in each step that needs it
    # "step": the device ran steps; "experts": the part of that in expert layers, waits included;
    # "bus" and "cpu": those lanes were busy, which overlaps the others.
    busy_seconds: dict[str, float]
    expert_map: ExpertMap | None = None  # only in answer to a peek
    is_asleep: bool = False
    disk_read_bytes: int | None = None  # of experts; None where RAM holds them all
    expert_bytes: int = 0  # of one expert as it is held: the mean over layers
    drafts: DraftCounts | None = None  # None where nothing is drafted
