"""Runs chat templates as transformers does, in a process whose time and memory are limited.

It is run as a script and imports nothing of Rimuru or transformers, so that it starts in a moment.
"""

import functools
import json
import runpy
import sys
from collections import UserString
from datetime import datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# An answer is one of these, then text in UTF-8. It is never a pickle, since a template made it.
RENDERED, FAILED, TOO_LARGE = b"r", b"f", b"l"


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own would escape for HTML, and sort the keys. A `UserString` is left unquoted."""
    if isinstance(value, UserString):
        return value.data
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def environment() -> ImmutableSandboxedEnvironment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    return environment().from_string(source)


def _answer(source: str, variables: dict[str, Any] | None, most_characters: int) -> bytes:
    try:
        template = _compiled(source)
        text = "" if variables is None else template.render(variables)
        return TOO_LARGE if len(text) > most_characters else RENDERED + text.encode(errors="surrogatepass")
    except MemoryError:
        return TOO_LARGE
    except Exception as error:  # a template is a program, and may fail in any way
        return FAILED + str(error)[:10_000].encode(errors="surrogatepass")


if __name__ == "__main__":
    serve = runpy.run_path(str(Path(__file__).parent / "worker_loop.py"))["serve"]
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]), _answer)
