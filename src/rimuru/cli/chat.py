"""`rimuru chat`: a conversation with a model, through a running server or one of its own."""

from __future__ import annotations

import argparse
import base64
import contextlib
import json
import mimetypes
import os
import re
import select
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rimuru.cli import engine_flags, serve
from rimuru.cli.api_flags import KEY_VARIABLE
from rimuru.config import EngineConfig
from rimuru.errors import RequestError, RimuruError
from rimuru.server.settings import ServerSettings
from rimuru.utils.units import format_size

if TYPE_CHECKING:
    import httpx

# A terminal would obey these instead of showing them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DEFAULT_URL = f"http://{serve.DEFAULT_HOST}:{serve.DEFAULT_PORT}"
_PASTE_SECONDS = 0.02  # lines that follow each other this closely were not typed
_HELP = """\
/image FILE  attaches an image to the next message
/reset       forgets the conversation, and keeps the system prompt
/exit        leaves, as does Ctrl-D
/help        shows this
Ctrl-C cuts a reply short. Pasted lines are one message."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "With MODEL, it starts a server of its own. Without, it talks to a running one."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="as for `rimuru serve`")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--url", help=f"the running server (default: {_DEFAULT_URL})")
    parser.add_argument("--api-key", metavar="KEY", help=f"the server's key (default: ${KEY_VARIABLE})")
    parser.add_argument("--system-prompt", "--system", metavar="TEXT", help="comes before the conversation")
    serve.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    keys = tuple(filter(None, [args.api_key or os.environ.get(KEY_VARIABLE)]))
    ServerSettings(model_names=("any",), api_keys=keys)  # refuses one that no server could have
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    if args.model is None:
        if args.revision or engine_flags.engine_config(args) != EngineConfig():
            raise RimuruError(
                "A running server has its own settings: name a MODEL, or drop the engine's flags"
            )
        return _talk(args.url or _DEFAULT_URL, keys, opening)
    if args.url:
        raise RimuruError("MODEL starts a server, and --url names a running one: give only one of them")

    from rimuru.cli.own_server import own_server

    with own_server(args, keys) as url:
        return _talk(url, keys, opening)


def _talk(given_url: str, keys: tuple[str, ...], opening: list[dict[str, str]]) -> int:
    import httpx

    url = given_url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {keys[0]}"} if keys else {}
    try:
        # A proxy that the environment names could not reach this machine's loopback.
        is_local = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")
        timeout = httpx.Timeout(10, read=None)  # a long prompt may take minutes
        with httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_local) as client:
            return _converse(client, _model_name(client), opening)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise RimuruError(f"--url is {given_url!r}: give one such as http://127.0.0.1:8000") from None
    except (httpx.ConnectError, httpx.ConnectTimeout):
        raise RimuruError(
            f"No server answers at {url}: start one with `rimuru serve MODEL`, name it with --url, "
            "or run `rimuru chat MODEL`"
        ) from None
    except httpx.HTTPError as error:
        raise RimuruError(f"The connection to {url} broke ({error!r}): see the server's log") from None


def _model_name(client: httpx.Client) -> str:
    response = client.get("/v1/models", timeout=10)
    _check(response)
    try:
        return response.json()["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise RimuruError(f"{response.url} lists no model: check --url") from None


def _converse(client: httpx.Client, model: str, opening: list[dict[str, str]]) -> int:
    """Returns the exit status: 1 if a message that was piped in got no whole reply."""
    interactive = sys.stdin.isatty()
    if interactive:
        _edit_lines()
        print(f"Talking to {_shown(model)}. /help lists the commands; Ctrl-D leaves.")
    history: list[dict[str, Any]] = opening
    images, status = [], 0
    for message in _messages(interactive):
        match message.strip():
            case command if command.split()[0] == "/image":
                try:
                    images.append(_image_part(command.removeprefix("/image").strip()))
                except RequestError as error:
                    print(f"rimuru: error: {error}", file=sys.stderr)
                    if not interactive:  # or the next message would be answered without its image
                        return 1
                continue
            case "/exit":
                break
            case "/help":
                print(_HELP, file=sys.stderr)
                continue
            case "/reset":
                history, images = opening, []
                print("The conversation is forgotten.", file=sys.stderr)
                continue
        content = [*images, {"type": "text", "text": message}] if images else message
        asked, images, reply = [*history, {"role": "user", "content": content}], [], ""
        try:
            for text in _stream(client, model, asked):
                reply += text
                print(_shown(text), end="", flush=True)
        except RequestError as error:
            print(end="\n" * bool(reply), flush=True)
            print(f"rimuru: error: {error}", file=sys.stderr)
            status = int(not interactive)
            continue
        except KeyboardInterrupt:
            if not interactive:
                raise
        print()
        history = [*asked, {"role": "assistant", "content": reply}]
    return status


def _image_part(typed: str) -> dict[str, Any]:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    from rimuru.text.images.fetching import MAX_FILE_BYTES

    names = [typed]
    with contextlib.suppress(ValueError):
        names.append(" ".join(shlex.split(typed)))
    try:
        with open(next(filter(os.path.isfile, map(os.path.expanduser, names))), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (StopIteration, OSError):
        raise RequestError(f"There is no file {_shown(typed)!r} to read: write /image FILE") from None
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{_shown(typed)} is over {format_size(MAX_FILE_BYTES)}: use a smaller image")
    kind = mimetypes.guess_type(file.name)[0] or "image/png"
    return {
        "type": "image_url",
        "image_url": {"url": f"data:{kind};base64,{base64.b64encode(data).decode()}"},
    }


def _edit_lines() -> None:
    """Gives `input` editing and history. Where the terminal marks a paste, that waits for Enter."""
    with contextlib.suppress(ImportError):
        import readline

        if "GNU" in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")


def _messages(interactive: bool) -> Iterator[str]:
    while True:
        try:
            line = (
                input("> " if interactive else "").removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").rstrip("\r")
            )
            while interactive and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                line += "\n" + input()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise RimuruError(f"The input is not {error.encoding} text: convert it") from None
        if line.strip():
            yield line


def _stream(client: httpx.Client, model: str, messages: list[dict[str, Any]]) -> Iterator[str]:
    """Yields the answer. Reasoning goes to standard error as it comes, so a pipe gets the answer alone."""
    body = json.dumps({"model": model, "messages": messages, "stream": True})
    headers = {"content-type": "application/json"}
    with client.stream("POST", "/v1/chat/completions", content=body, headers=headers) as response:
        _check(response)
        is_reasoning = False
        for line in response.iter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise RequestError(_shown(chunk["error"]["message"]))
            for choice in chunk["choices"]:
                text = choice["delta"].get("content") or ""
                if reasoning := choice["delta"].get("reasoning"):
                    is_reasoning = True
                    print(_shown(reasoning), end="", file=sys.stderr, flush=True)
                if is_reasoning and text:
                    is_reasoning = False
                    print("\n", file=sys.stderr)
                yield text
                if choice["finish_reason"] == "length":
                    print("\n(The reply was cut off at its length limit.)", end="", file=sys.stderr)


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    if response.status_code == 401:
        raise RimuruError("The server wants its key: give the right one with --api-key")
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, LookupError, TypeError):
        raise RimuruError(
            f"{response.url} answered with status {response.status_code}: check --url"
        ) from None
    raise RequestError(_shown(message))


def _shown(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r", ""))
