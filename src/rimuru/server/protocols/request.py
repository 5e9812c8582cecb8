"""How any protocol's request becomes a generation."""

import dataclasses
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from rimuru.checkpoint.sampling_defaults import SamplingDefaults
from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, whole_number
from rimuru.server.errors import UnknownModel
from rimuru.server.generation import Generation
from rimuru.server.protocols.choices_writer import ChoiceExtras
from rimuru.server.protocols.request_fields import ChatFields, ReplyFields, RouteFields, Whole
from rimuru.server.protocols.responses_store import ResponseStore
from rimuru.server.protocols.writer import Writer
from rimuru.text.chat import Chat, Effort, Tool, ToolChoice, Turn
from rimuru.text.fields import Fields, Json
from rimuru.text.images.reading import ANYONE, Reader
from rimuru.text.prompts import Prompt, Prompter, PromptTooLong
from rimuru.text.reply import Reading
from rimuru.text.vocabulary import Vocabulary

# The engine gets a copy of the prompt and of the grammar for each choice. These bound one request's copies.
MAX_COPIED_TOKENS = 1 << 22
MAX_COPIED_GRAMMAR = 1 << 24
MAX_COPIED_PIXELS = 1 << 30


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    prompter: Prompter
    vocabulary: Vocabulary
    defaults: SamplingDefaults
    store: ResponseStore = dataclasses.field(default_factory=ResponseStore)
    # Each request gets a copy with its ticket's check, which raises unless so many replies could be served.
    check_room: Callable[[int], None] = lambda replies: None
    reader: Reader = ANYONE  # likewise the request's own, with its key as the salt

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

    def params(self, max_tokens: int | None, **fields: Any) -> SamplingParams:
        """`None` means the default."""
        given = {name: value for name, value in fields.items() if value is not None}
        if type(given.get("top_p")) in (int, float) and given["top_p"] == 0:
            given["top_p"] = 1e-9  # OpenAI and Anthropic allow 0, which keeps the likeliest token
        defaults, ceiling = self.defaults
        if max_tokens is None and "max_tokens" in defaults:
            least = whole_number("min_tokens", given.get("min_tokens", 0), 0, 1 << 62)
            max_tokens = max(defaults["max_tokens"], least)
        given["max_tokens"] = min(filter(None, (max_tokens, ceiling)), default=None)
        params = SamplingParams(**defaults | given)
        self.prompter.check(params)
        return params

    def generation(self, source: Iterable[Prompt], params: SamplingParams, reading: Reading) -> Generation:
        """A source that tokenises as it goes is read no further than the limits."""
        prompts, length, form = [], 0, params.structured_outputs
        for prompt in source:
            prompts.append(prompt)
            length += len(prompt.tokens)
            for what, amount, most in (
                ("prompt tokens", length, MAX_COPIED_TOKENS),
                ("allowed token ids", len(prompts) * len(params.allowed_token_ids or ()), MAX_COPIED_TOKENS),
                ("bytes of images", prompt.image_bytes, MAX_COPIED_PIXELS),
                ("characters of grammar", len(prompts) * form.characters if form else 0, MAX_COPIED_GRAMMAR),
            ):
                if params.n * amount > most:
                    raise RequestError(
                        f"The request's choices hold {params.n * amount} {what} in all, or more, over the "
                        f"limit of {most}: lower n, or send fewer prompts at once",
                        param="n",
                    )
            params.check_prompt_length(params.n * length)
        return Generation(self.vocabulary, prompts, params, reading, self.prompter.cached_page_tokens)

    def reader_for(self, cache_salt: object) -> Reader:
        return self.reader._replace(salt=ascii((self.reader.salt, cache_salt)))

    def chat(self, chat: Chat, params: SamplingParams, reading: Reading, keep: int | None) -> Generation:
        prompt, exchange = self.prompter.converse(chat, keep, self.reader_for(params.cache_salt))
        reading = reading._replace(new_parser=exchange.new_parser, single_call=not chat.choice.parallel)
        return self.generation([prompt], prompt.ending(exchange.bind(params)), reading)


class Query(RouteFields):
    """A request that the engine has no part in."""

    @abstractmethod
    def answer(self, model: ServedModel) -> Json:
        """May take long: call it on a thread."""


class GenerationRequest(RouteFields, ReplyFields):
    @abstractmethod
    def prepare(self, model: ServedModel, owner: str) -> Writer:
        """`owner` stands for the API key. May take long: call it on a thread."""

    def overflow_events(self, model: ServedModel, error: PromptTooLong) -> bytes | None:
        """A stream, for a protocol that reports an overlong prompt in one and not by its status."""
        return None

    def _reading(self, model: ServedModel) -> Reading:
        shown = frozenset() if self.skip_special_tokens else model.vocabulary.special
        return Reading(shown_tokens=shown, include_stop=self.include_stop_str_in_output)

    def _keep(self, model: ServedModel, room: int | None = None) -> int | None:
        return model.prompter.kept_tokens(self.truncate_prompt_tokens, room)


class StreamOptions(Fields):
    LABELS: ClassVar = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    """OpenAI's two completion requests, whose replies have room for several choices and for the prompt."""

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Whole = None
    best_of: int | None = None
    prompt_logprobs: Whole = None
    echo: bool = False
    return_token_ids: bool = False

    def sampling(self) -> Json:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported: leave it out, or make it equal n", param="best_of")
        return super().sampling() | {"n": self.n, "prompt_logprobs": self.prompt_logprobs}

    def _extras(self) -> ChoiceExtras:
        has_usage = self.stream_options.include_usage
        return ChoiceExtras(
            last_usage=has_usage,
            running_usage=has_usage and self.stream_options.continuous_usage_stats,
            prompt_logprobs=self.prompt_logprobs is not None,
            token_ids=self.return_token_ids,
        )


class ConversationRequest(GenerationRequest, ChatFields):
    """The three chat protocols, each of which has its own shapes for turns and tools."""

    DEFAULT_EFFORT: ClassVar[Effort | None] = None

    def sampling(self) -> Json:
        budgets = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
            "reasoning.max_tokens": self.reasoning.max_tokens,
            "thinking.budget_tokens": self.thinking and self.thinking.budget_tokens,
        }
        limits = [
            whole_number(name, value, 0, 1 << 62)
            for name, value in budgets.items()
            if value not in (None, -1)
        ]
        return super().sampling() | {"thinking_token_budget": min(limits, default=None)}

    def _generation(self, model: ServedModel, chat: Chat, ceiling: int | None, **fields: Any) -> Generation:
        """With a `ceiling` of 0, the prompt is only read into the cache."""
        params = model.params(1 if ceiling == 0 else ceiling, **self.sampling(), **fields)
        reading = self._reading(model)._replace(
            hides_reasoning=self.reasoning.exclude or not self.include_reasoning, prompt_only=ceiling == 0
        )
        return model.chat(chat, params, reading, self._keep(model, params.max_tokens))

    def _chat(self, turns: list[Turn], tools: list[Tool], choice: ToolChoice, is_begun: bool = False) -> Chat:
        """`is_begun`: the protocol continues the last turn unasked."""
        if self.continue_final_message and (
            self.add_generation_prompt or not turns or turns[-1].role != "assistant"
        ):
            raise RequestError(
                "continue_final_message needs the assistant's message last, and no add_generation_prompt",
                param="continue_final_message",
            )
        continues = self.continue_final_message or (is_begun and not self.add_generation_prompt)
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        leading = [Turn("system", list(parts)) for parts in (system, [self.instructions or ""]) if any(parts)]
        effort = self._effort()
        variables: Json = {"documents": self.documents} if self.documents else {}
        if effort is None and self._asks_to_think():
            variables["enable_thinking"] = True
        return Chat(
            turns=leading + turns,
            tools=tools,
            choice=choice._replace(parallel=choice.parallel and self.parallel_tool_calls),
            effort=effort,
            form=self.form(),
            variables=variables | self.chat_template_kwargs,
            ending="continue" if continues else "none" if self.add_generation_prompt is False else "ask",
        )

    def _effort(self) -> Effort | None:
        """Any switch that is off wins."""
        if False in (self.enable_thinking, self.reasoning.enabled) or (
            self.thinking and self.thinking.type == "disabled"
        ):
            return "none"
        if stated := self.reasoning_effort or self.reasoning.effort or self.output_config.effort:
            return stated
        if self.thinking:
            return self.thinking.effort()
        return None if self._asks_to_think() else self.DEFAULT_EFFORT

    def _asks_to_think(self) -> bool:
        return bool(self.enable_thinking or self.reasoning.enabled or self.reasoning.max_tokens)
