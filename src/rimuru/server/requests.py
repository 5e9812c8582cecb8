"""Reads the bodies of OpenAI's two completion requests."""

import codecs
import json
from abc import abstractmethod
from typing import Any, ClassVar, Self

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from rimuru.errors import RequestError
from rimuru.sampling import MAX_LOGPROBS, SamplingParams, check_max_tokens, refusal, whole_number
from rimuru.server.errors import BodyTooLarge
from rimuru.text.prompts import Prompt, Prompter, split_batch
from rimuru.units import MIB, format_size

MAX_BODY_BYTES = 8 * MIB
MAX_PROMPTS = 1024

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "seed", "stop", "stop_token_ids", "ignore_eos")
# They label a request for the client's own records, and never change a reply.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


async def read_json(request: Request) -> dict[str, Any]:
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= MAX_BODY_BYTES:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise BodyTooLarge(
            f"The request's body is over the limit of {format_size(MAX_BODY_BYTES)}: send less"
        )
    try:
        # Unlike the standard library's, this parser refuses lone surrogates and runaway nesting.
        fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object")
    return fields


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Fields):
    include_usage: bool | None = None


class GenerationRequest(_Fields):
    """Fields typed `Any` are checked by `SamplingParams` and `Prompter`, which the offline API shares."""

    # Fields that are not implemented, and the values at which that makes no difference.
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {
        "n": (1,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "logit_bias": ({},),
        "echo": (False,),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: Any = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        given = {}
        for name, value in fields.items():
            if value is None or name in _LABELS or value in cls.NEUTRAL.get(name, ()):
                continue
            if name in cls.NEUTRAL:
                neutral = json.dumps(cls.NEUTRAL[name][0])
                raise RequestError(f"{name} is not supported: leave it out, or send {neutral}", param=name)
            if name not in cls.model_fields:
                raise _unsupported(name)
            given[name] = value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            name = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                raise _unsupported(name) from None
            raise RequestError(f"{name}: {fault['msg']}", param=name) from None

    @abstractmethod
    def params(self) -> SamplingParams: ...

    @abstractmethod
    def prompts(self, prompter: Prompter) -> list[Prompt]:
        """May take long: call it on a thread."""

    def _params(self, max_tokens: Any, logprobs: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in self.model_fields_set.intersection(_SAMPLING_FIELDS)}
        return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **given)


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar = {**GenerationRequest.NEUTRAL, "best_of": (1,), "suffix": ("",)}

    prompt: Any
    max_tokens: Any = 16
    logprobs: Any = None

    def params(self) -> SamplingParams:
        return self._params(self.max_tokens, self.logprobs)

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        batch = split_batch(self.prompt)
        if not 1 <= len(batch) <= MAX_PROMPTS:
            raise refusal("prompt", self.prompt, f"one prompt, or a list of 1 to {MAX_PROMPTS}")
        return [prompter.completion(prompt) for prompt in batch]


class ChatRequest(GenerationRequest):
    NEUTRAL: ClassVar = {
        **GenerationRequest.NEUTRAL,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: Any
    max_tokens: Any = None
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: Any = 0
    chat_template_kwargs: dict[str, Any] = {}

    def params(self) -> SamplingParams:
        names = self.model_fields_set.intersection(("max_tokens", "max_completion_tokens"))
        ceiling = min((check_max_tokens(name, getattr(self, name)) for name in names), default=None)
        alternatives = whole_number("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if alternatives and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._params(ceiling, alternatives if self.logprobs else None)

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        return [prompter.chat(self.messages, self.chat_template_kwargs)]


def _unsupported(name: str) -> RequestError:
    return RequestError(f"The field {name[:100]!r} is not supported: leave it out", param=name[:100])
