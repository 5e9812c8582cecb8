"""The one table of request fields.

Clients carry names from one protocol to the next, so every route knows every name here. It serves the
fields that it declares or inherits, accepts the labels, and refuses any other unless its value is neutral.
"""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, StructuredOutputsParams, check_max_tokens
from rimuru.server.protocols.formats import ResponseFormat, StructuredOutputs
from rimuru.text.chat import Effort
from rimuru.text.fields import Fields, Items, Json

# `SamplingParams` checks these, for the offline API too. Their types here are for the OpenAPI description.
Number = SkipValidation[float | None]
Whole = SkipValidation[int | None]
Tokens = SkipValidation[list[int] | None]
Schema = SkipValidation[str | Json | None]

# They never change a reply.
LABELS = (
    "user",
    "metadata",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "cache_control",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "max_tool_calls",  # of hosted tools
    "guided_decoding_backend",
)
# Only some protocols have a place for these. Each has the values at which it asks nothing of the others.
PROTOCOL_FIELDS: dict[str, tuple[Any, ...]] = {
    "prompt": ("",),
    "messages": ([],),
    "input": (),
    "tokens": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "include": ([],),
    "add_special_tokens": (False,),
    "return_token_ids": (False,),
    "return_token_strs": (False,),
    "previous_response_id": (),
    "truncation": ("disabled",),
    "suffix": ("",),
    "input_prefix": ("",),
    "input_suffix": ("",),
    "input_extra": ([],),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
    "response_fields": ([],),
}
# No route serves these. Their values are as above.
UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "background": (False,),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    # vLLM's
    "bad_words": ([],),
    "mm_processor_kwargs": ({},),
    "chat_template": (),
    "guided_whitespace_pattern": (),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    # llama.cpp's
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "n_probs": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_CEILINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict")


class TextConfig(Fields):
    format: ResponseFormat = Field(default_factory=ResponseFormat)


class OutputConfig(TextConfig):
    effort: Effort | None = None


class ReplyFields(Fields):
    """Every route that generates serves these. Those named as in `SamplingParams` go straight there."""

    stream: bool = False
    truncate_prompt_tokens: Whole = None
    cache_salt: SkipValidation[str | None] = None
    priority: Whole = None

    temperature: Number = None
    top_p: Number = None
    top_k: Whole = None
    min_p: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    repetition_penalty: Number = None
    repeat_penalty: Number = None  # llama.cpp's
    logit_bias: SkipValidation[dict[str, float] | None] = None
    allowed_token_ids: Tokens = None
    seed: Whole = None

    max_tokens: Whole = None
    max_completion_tokens: Whole = None
    max_output_tokens: Whole = None
    max_new_tokens: Whole = None
    n_predict: Whole = None  # llama.cpp's
    min_tokens: Whole = None
    thinking_token_budget: Whole = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_sequences: Items[str] = []
    stop_token_ids: Tokens = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    text: TextConfig = Field(default_factory=TextConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat = Field(default_factory=ResponseFormat)
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    json_schema: Schema = None  # llama.cpp's
    grammar: str = ""  # likewise

    def sampling(self) -> Json:
        """Fields of `SamplingParams`, but for `max_tokens` and the form. `None` means the default."""
        given = {name: getattr(self, name) for name in _PLAIN_SAMPLING}
        if self.repetition_penalty is None:
            given["repetition_penalty"] = self.repeat_penalty
        elif self.repeat_penalty not in (None, self.repetition_penalty):
            raise RequestError("repeat_penalty is repetition_penalty: give only one", param="repeat_penalty")
        if self.stop_sequences:
            stops = SamplingParams(stop=self.stop).stop_strings + self.stop_sequences
            try:
                given["stop"] = SamplingParams(stop=stops).stop
            except RequestError as error:
                raise RequestError(f"stop_sequences: {error}", param="stop_sequences") from None
        return given

    def ceiling(self, zero_allowed: bool = False) -> int | None:
        """The least of the request's limits on the reply's tokens. No value is too high."""
        limits = []
        for name in _CEILINGS:
            value = getattr(self, name)
            if type(value) is int:
                value = 1 << 62 if (name, value) == ("n_predict", -1) else min(value, 1 << 62)
            if value is not None:
                is_zero = zero_allowed and type(value) is int and value == 0
                limits.append(0 if is_zero else check_max_tokens(name, value))
        return min(limits, default=None)

    def form(self) -> StructuredOutputsParams | None:
        forms = {
            "response_format": self.response_format.form("response_format"),
            "text.format": self.text.format.form("text.format"),
            "output_config.format": self.output_config.format.form("output_config.format", True),
            "output_format": self.output_format.form("output_format", True),
            "structured_outputs": self.structured_outputs.form() if self.structured_outputs else None,
        }
        for name, kind, value in (
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("grammar", "grammar", self.grammar or None),
        ):
            if value is not None:
                given: Json = {kind: value}
                forms[name] = StructuredOutputsParams(**given)
        names = [name for name, form in forms.items() if form is not None]
        if any(forms[name] != forms[names[0]] for name in names):
            raise RequestError(f"A reply can take one form: give one of {', '.join(names)}", param=names[-1])
        return forms[names[0]] if names else None


_PLAIN_SAMPLING = [
    name
    for name in SamplingParams.__dataclass_fields__
    if name in ReplyFields.model_fields and name not in ("max_tokens", "structured_outputs")
]


class SystemText(Fields):
    LABELS: ClassVar = ("cache_control", "citations")

    type: Literal["text"]
    text: str


class Reasoning(Fields):
    """The Responses API's, with OpenRouter's additions."""

    LABELS: ClassVar = ("summary", "generate_summary")

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: Whole = None


class Thinking(Fields):
    """Anthropic's."""

    LABELS: ClassVar = ("display",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None

    def effort(self) -> Effort:
        if self.budget_tokens is None:
            return "medium"
        return "low" if self.budget_tokens < 4096 else "medium" if self.budget_tokens < 16384 else "high"


class ChatFields(Fields):
    """The three chat protocols serve these, which mean nothing without a chat template."""

    system: str | Items[SystemText] = ""
    instructions: str | None = None
    documents: Items[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    parallel_tool_calls: bool = True

    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_budget: Whole = None  # Qwen's own service's
    include_reasoning: bool = True


def _defaults(kind: type[Fields]) -> dict[str, tuple[Any, ...]]:
    plain = {name: field.default for name, field in kind.model_fields.items()}
    return {
        name: (value,) if isinstance(value, int | str | list | dict) else () for name, value in plain.items()
    }


class RouteFields(Fields):
    """The base of every route's body."""

    LABELS: ClassVar = LABELS
    NEUTRAL: ClassVar = _defaults(ReplyFields) | _defaults(ChatFields) | PROTOCOL_FIELDS | UNSUPPORTED_FIELDS

    model: str | None = None
