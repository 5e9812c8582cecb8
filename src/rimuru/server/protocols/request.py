"""What the protocols' requests have in common."""

import dataclasses
import reprlib
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, check_max_tokens
from rimuru.server.errors import UnknownModel
from rimuru.server.generation import Generation
from rimuru.server.protocols.writer import Writer
from rimuru.text.chat import Chat, Effort
from rimuru.text.fields import Fields, Json
from rimuru.text.prompts import Prompt, Prompter, PromptTooLong
from rimuru.text.reply import Reading
from rimuru.text.vocabulary import Vocabulary

# `SamplingParams` checks these, for the offline API too. Their types here are for the OpenAPI description.
Number = SkipValidation[float | None]
Whole = SkipValidation[int | None]

# The engine gets a copy of the prompt and of the grammar for each choice. These bound one request's copies.
MAX_COPIED_TOKENS = 1 << 22
MAX_COPIED_GRAMMAR = 1 << 24


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    prompter: Prompter
    vocabulary: Vocabulary
    defaults: Json  # of `SamplingParams`

    @property
    def name(self) -> str:
        return self.names[0]

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            raise UnknownModel(
                f"The model {reprlib.repr(name)} is not served here: ask for {self.name!r}",
                param="model",
                code="model_not_found",
            )

    def params(self, ceilings: Json, **fields: Any) -> SamplingParams:
        """`ceilings` are the request's limits on the reply's tokens, by name. `None` means the default."""
        limits = [
            check_max_tokens(name, min(value, 1 << 62) if type(value) is int else value)
            for name, value in (*ceilings.items(), ("max_tokens", self.defaults.get("max_tokens")))
            if value is not None
        ]
        given = {name: value for name, value in fields.items() if value is not None}
        if type(given.get("top_p")) in (int, float) and given["top_p"] == 0:
            given["top_p"] = 1e-9  # OpenAI and Anthropic allow 0, which keeps the likeliest token
        given["max_tokens"] = min(limits, default=None)
        params = SamplingParams(**self.defaults | given)
        self.prompter.check(params)
        return params

    def generation(self, prompts: list[Prompt], params: SamplingParams, reading: Reading) -> Generation:
        length, form = sum(len(prompt.tokens) for prompt in prompts), params.structured_outputs
        for what, amount, most in (
            ("prompt tokens", length, MAX_COPIED_TOKENS),
            ("characters of grammar", len(prompts) * form.characters if form else 0, MAX_COPIED_GRAMMAR),
        ):
            if params.n * amount > most:
                raise RequestError(
                    f"The request's choices hold {params.n * amount} {what} in all, over the limit of "
                    f"{most}: lower n, or send fewer prompts at once",
                    param="n",
                )
        params.check_prompt_length(params.n * length)
        return Generation(self.vocabulary, prompts, params, reading)

    def chat(self, chat: Chat, params: SamplingParams, reading: Reading | None = None) -> Generation:
        prompt, exchange = self.prompter.converse(chat)
        reading = reading or Reading()
        reading = reading._replace(
            new_parser=exchange.new_parser,
            shown_tokens=reading.shown_tokens | exchange.markers,
            single_call=not chat.choice.parallel,
        )
        return self.generation(
            [prompt], dataclasses.replace(params, structured_outputs=exchange.form), reading
        )


class Query(Fields):
    """A request that the engine has no part in."""

    model: str | None = None

    @abstractmethod
    def answer(self, model: ServedModel) -> Json:
        """May take long: call it on a thread."""


class GenerationRequest(Fields):
    model: str | None = None
    stream: bool = False
    temperature: Number = None
    top_p: Number = None
    top_k: Whole = None

    @abstractmethod
    def prepare(self, model: ServedModel) -> Writer:
        """May take long: call it on a thread."""

    def overflow_events(self, model: ServedModel, error: PromptTooLong) -> bytes | None:
        """A stream, for a protocol that reports an overlong prompt in one and not by its status."""
        return None

    def _sampling(self) -> Json:
        return {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}


class Thinking(Fields):
    """Anthropic's switch, which some clients send to the chat route too."""

    LABELS: ClassVar = ("display",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None

    def effort(self, stated: Effort | None) -> Effort:
        if self.type == "disabled":
            return "none"
        if stated is not None or self.budget_tokens is None:
            return stated or "medium"
        return "low" if self.budget_tokens < 4096 else "medium" if self.budget_tokens < 16384 else "high"
