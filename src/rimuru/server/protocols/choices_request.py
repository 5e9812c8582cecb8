"""The fields that OpenAI's two completion requests share, with vLLM's additions."""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import StructuredOutputsParams
from rimuru.server.protocols.choices_writer import UsageReport
from rimuru.server.protocols.request import GenerationRequest, Number, ServedModel, Whole
from rimuru.text.fields import Fields, Json
from rimuru.text.reply import Reading

LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "store",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
_SAMPLING_FIELDS = (
    "n",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "prompt_logprobs",
)


class StreamOptions(Fields):
    LABELS: ClassVar = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False

    def usage_report(self) -> UsageReport:
        return "never" if not self.include_usage else "always" if self.continuous_usage_stats else "last"


class NamedSchema(Fields):
    LABELS: ClassVar = ("name", "description", "strict")  # every schema is held to strictly

    definition: Json = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def forms(self) -> list[Json]:
        if self.type != "json_schema":
            return [{"json_object": True}] if self.type == "json_object" else []
        if self.json_schema is None:
            raise RequestError("response_format of this type needs json_schema", param="response_format")
        return [{"json": self.json_schema.definition}]


class StructuredOutputs(Fields):
    NEUTRAL: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    definition: SkipValidation[str | Json | None] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None
    grammar: str | None = None

    def form(self) -> Json:
        others = ("json_object", "regex", "choice", "grammar")
        return {"json": self.definition, **{name: getattr(self, name) for name in others}}


class ChoicesRequest(GenerationRequest):
    LABELS: ClassVar = (*LABELS, "request_id", "guided_decoding_backend")
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {
        "use_beam_search": (False,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "truncate_prompt_tokens": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "cache_salt": (),
    }

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Whole = None
    n: Whole = None
    best_of: int | None = None
    min_p: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    repetition_penalty: Number = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: Whole = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool = False
    min_tokens: Whole = None
    prompt_logprobs: Whole = None
    echo: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SkipValidation[str | Json | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None

    def _sampling(self) -> Json:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported: leave it out, or make it equal n", param="best_of")
        return super()._sampling() | {name: getattr(self, name) for name in _SAMPLING_FIELDS}

    def _reading(self, model: ServedModel) -> Reading:
        shown = frozenset() if self.skip_special_tokens else model.vocabulary.special
        return Reading(shown_tokens=shown, include_stop=self.include_stop_str_in_output)

    def _form(self) -> StructuredOutputsParams | None:
        forms = self.response_format.forms() if self.response_format else []
        if self.structured_outputs is not None:
            forms.append(self.structured_outputs.form())
        for name in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{name}")) is not None:
                forms.append({name: value})
        if len(forms) > 1:
            raise RequestError(
                "A reply can take one form: give one of response_format, structured_outputs and guided_*",
                param="structured_outputs",
            )
        return StructuredOutputsParams(**forms[0]) if forms else None
