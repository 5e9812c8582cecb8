"""The base of every JSON object that users send."""

import functools
import json
import logging
import threading
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, core_schema

from rimuru.errors import RequestError

logger = logging.getLogger(__name__)

_MAX_NOTICES = 200
_noticed: set[str] = set()
_noticing = threading.Lock()

Json = dict[str, Any]
_Item = TypeVar("_Item")
# Without `fail_fast`, a list of a million bad items would make a million errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]


def notice_skipped(kind: str, name: object) -> None:
    """Logged once for each name, since clients send the same with every request."""
    if len(_noticed) >= _MAX_NOTICES:
        return
    what = f"{kind} {str(name)[:60]!r}"
    with _noticing:
        if what not in _noticed:
            _noticed.add(what)
            logger.warning("Requests carry the %s, which has no meaning here and is skipped", what)
            if len(_noticed) == _MAX_NOTICES:
                logger.warning("No more is said about what is skipped")


class Fields(BaseModel):
    """`null` means the default. An unknown field is skipped, with a notice in the log."""

    model_config = ConfigDict(strict=True)

    # Known fields that never change a reply, such as a client's own labels.
    LABELS: ClassVar[tuple[str, ...]] = ()
    # Known fields that would change a reply but are not implemented, and the values at which they do not.
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error, fields) from None

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = _declared(cls)
        given = {}
        for name, value in fields.items():
            if value is None or (name in cls.LABELS and name not in known):
                continue
            if name in known:
                given[name] = value
            elif name not in cls.NEUTRAL:
                notice_skipped("field", name)
            elif value not in (neutral := cls.NEUTRAL[name]):
                remedy = f"leave it out, or send {json.dumps(neutral[0])}" if neutral else "leave it out"
                raise RequestError(f"{name} is not supported here: {remedy}", param=name)
        return given


class Other(BaseModel):
    """Stands in a union for every type that has no class of its own."""

    type: str


class ByType:
    """Marks a union whose classes are told apart by `type`. Unlike pydantic's own, it allows a default."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        choices, default = {}, None
        for kind in get_args(union):
            field, schema = kind.model_fields["type"], handler.generate_schema(kind)
            choices.update(dict.fromkeys(get_args(field.annotation) or [""], schema))
            default = default if field.is_required() else field.default

        def choose(value: Any) -> str | None:
            if not isinstance(value, dict):
                return getattr(value, "type", None)
            name = value.get("type") or default
            return name if isinstance(name, str) and name in choices else ""

        wanted = f"Input should be an object with a type such as {', '.join(filter(None, choices))}"
        return core_schema.tagged_union_schema(
            choices, choose, custom_error_type="unknown_type", custom_error_message=wanted
        )


@functools.cache
def _declared(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _refusal(error: ValidationError, fields: object) -> RequestError:
    """Each kind in a union has its own fault. The deepest is that of the kind which the user meant."""
    faults = error.errors(include_input=False, include_url=False)
    fault = max(faults, key=lambda fault: (len(fault["loc"]), fault["type"] != "literal_error"))
    where = ""
    for index, step in enumerate(fault["loc"]):  # the steps that are not in the input name such kinds
        if isinstance(fields, list) and isinstance(step, int):
            where, fields = f"{where}[{step}]", fields[step]
        elif isinstance(fields, dict) and step in fields:
            where, fields = f"{where}.{step}", fields[step]
        elif fault["type"] == "missing" and index == len(fault["loc"]) - 1:
            where += f".{step}"
    where = where.removeprefix(".")[:200]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return RequestError(f"{where}: {cause}", param=where) if where else cause
    return RequestError(f"{where}: {fault['msg'][:300]}", param=where)
