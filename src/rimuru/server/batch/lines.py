"""Reads a batch's input. A line that cannot be run is kept with its problem, and harms no other."""

import hashlib
import json
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from rimuru.errors import RequestError
from rimuru.sampling import refusal
from rimuru.text.fields import Json, notice_skipped
from rimuru.text.surrogates import parse_json
from rimuru.utils.data_files import DataFileError, read_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

# What a prompt is made of, in the order in which chat templates show it.
_PROMPT_FIELDS = ("cache_salt", "system", "instructions", "tools", "documents", "messages", "input", "prompt")
_FORM = "each line must be one JSON object with custom_id, method, url and body"


class BatchLine(NamedTuple):
    number: int
    digest: str  # of what it asks: the same however the line is spaced, and wherever it stands
    custom_id: str | None
    problem: str | None = None  # with one, the rest is empty
    url: str = ""
    body: bytes = b""
    model: str | None = None
    prompt: bytes = b""  # sorting by this brings together the lines whose prompts begin alike


def read_lines(path: Path) -> list[BatchLine]:
    """Refuses a file in which no line can be run, since it is hardly the one that was meant."""
    lines, first_uses = [], dict[str, int]()
    for number, text in enumerate(read_text(path, keeps_bad_bytes=True).split("\n"), 1):
        if not (text := text.removeprefix("\N{BYTE ORDER MARK}").strip()):  # joined files have several marks
            continue
        custom_id = None
        try:
            fields = _fields(text)
            custom_id = _custom_id(fields, number, first_uses)
            lines.append(_request(number, custom_id, fields))
        except RequestError as error:
            lines.append(BatchLine(number, digest_of(number, str(error)), custom_id, str(error)))
    if not lines:
        raise DataFileError(f"{path} is empty: {_FORM}")
    if all(line.problem for line in lines):
        raise DataFileError(f"No line of {path} can be run. Line {lines[0].number}: {lines[0].problem}")
    return lines


def digest_of(*values: object) -> str:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=12).hexdigest()


def _fields(text: str) -> Json:
    try:
        fields = parse_json(text.encode())
    except UnicodeEncodeError:
        raise RequestError("This is not Unicode text: unpack the file, or save it as UTF-8") from None
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise RequestError(f"This is not JSON ({cause}): {_FORM}") from None
    if not isinstance(fields, dict):
        raise RequestError(f"This is not an object: {_FORM}")
    return fields


def _custom_id(fields: Json, number: int, first_uses: dict[str, int]) -> str:
    if "custom_id" not in fields:
        raise RequestError(f"custom_id is missing: {_FORM}")
    if not isinstance(custom_id := fields["custom_id"], str):
        raise refusal("custom_id", custom_id, "a string")
    if (first := first_uses.setdefault(custom_id, number)) != number:
        raise RequestError(f"Line {first} has the custom_id {reprlib.repr(custom_id)} too: give each its own")
    return custom_id


def _request(number: int, custom_id: str, fields: Json) -> BatchLine:
    method, url, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")
    for name in fields.keys() - {"custom_id", "method", "url", "body"}:
        notice_skipped("field outside their body", name)
    if str(method).upper() != "POST":
        raise refusal("method", method, "POST")
    if not isinstance(url, str) or url not in ROUTES:
        raise refusal("url", url, f"one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise refusal("body", body, "a JSON object, as for that route")
    if body.get("stream"):
        raise RequestError("A batch's replies are written whole: drop stream")
    model = body["model"] if isinstance(body.get("model"), str) else None
    prompt = _compact([url, *map(body.get, _PROMPT_FIELDS)], sort_keys=True)
    digest = digest_of(custom_id, url, body)
    return BatchLine(number, digest, custom_id, None, url, _compact(body), model, prompt)


def _compact(value: Any, sort_keys: bool = False) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys).encode()
