"""The objects in which each protocol asks for a reply of some form."""

from typing import ClassVar, Literal

from pydantic import Field, SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import StructuredOutputsParams
from rimuru.text.fields import Fields, Json


class NamedSchema(Fields):
    definition: Json | None = Field(default=None, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool = False


class ResponseFormat(NamedSchema):
    """Chat has the schema within `json_schema`. Responses, Messages and llama.cpp have it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def form(self, where: str, always_strict: bool = False) -> StructuredOutputsParams | None:
        schema = self.json_schema or self
        if self.type == "text" and ("type" in self.model_fields_set or schema.definition is None):
            return None
        if schema.definition is not None:
            return StructuredOutputsParams(json=schema.definition, strict=always_strict or schema.strict)
        if self.type == "json_schema":
            raise RequestError(f"{where} of the type json_schema needs a schema", param=where)
        return StructuredOutputsParams(json_object=True)


class StructuredOutputs(Fields):
    """vLLM's."""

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

    def form(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(
            json=self.definition,
            json_object=self.json_object,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
        )
