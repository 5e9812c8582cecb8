"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass
from typing import Literal

from rimuru.records import FinishReason


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, then the likeliest
    finish_reason: FinishReason | Literal["error"] | None
    stop_reason: str | int | None  # the stop string or stop token that ended it, or the error's message

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0  # of the prompt
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
