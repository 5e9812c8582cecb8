"""`rimuru chat`: a conversation with a running server."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rimuru.cli.api_flags import KEY_VARIABLE
from rimuru.cli.serve import DEFAULT_HOST, DEFAULT_PORT
from rimuru.errors import RequestError, RimuruError
from rimuru.server.settings import ServerSettings

if TYPE_CHECKING:
    import httpx

# A terminal would obey these instead of showing them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default=f"http://{DEFAULT_HOST}:{DEFAULT_PORT}", help="the server (default: %(default)s)"
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"the server's key (default: ${KEY_VARIABLE})")


def run(args: argparse.Namespace) -> int:
    import httpx

    url = args.url.rstrip("/").removesuffix("/v1")
    headers = {}
    if key := args.api_key or os.environ.get(KEY_VARIABLE):
        ServerSettings(model_names=("any",), api_keys=(key,))  # refuses one that no server could have
        headers["authorization"] = f"Bearer {key}"
    try:
        # A proxy that the environment names could not reach this machine's loopback.
        is_local = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")
        timeout = httpx.Timeout(10, read=None)  # a long prompt may take minutes
        with httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_local) as client:
            return _converse(client, _model_name(client))
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise RimuruError(f"--url is {args.url!r}: give one such as http://127.0.0.1:8000") from None
    except (httpx.ConnectError, httpx.ConnectTimeout):
        raise RimuruError(
            f"No server answers at {url}: start one with `rimuru serve MODEL`, or name it with --url"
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


def _converse(client: httpx.Client, model: str) -> int:
    """Returns the exit status: 1 if a message that was piped in was refused."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        print(f"Talking to {_shown(model)}. Ctrl-C cuts a reply short; Ctrl-D leaves.")
    history: list[dict[str, str]] = []
    status = 0
    for line in _lines("> " if interactive else ""):
        asked = [*history, {"role": "user", "content": line}]
        reply = ""
        try:
            for text in _stream(client, model, asked):
                reply += text
                print(_shown(text), end="", flush=True)
        except RequestError as error:
            print(f"rimuru: error: {error}", file=sys.stderr)
            status = int(not interactive)
            continue
        except KeyboardInterrupt:
            if not interactive:
                raise
        print()
        history = [*asked, {"role": "assistant", "content": reply}]
    return status


def _lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").rstrip("\r")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise RimuruError(f"The input is not {error.encoding} text: convert it") from None
        if line.strip():
            yield line


def _stream(client: httpx.Client, model: str, messages: list[dict[str, str]]) -> Iterator[str]:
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
                raise RimuruError(_shown(chunk["error"]["message"]))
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
                    print("\n(The reply was cut off at the context limit.)", end="", file=sys.stderr)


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
    raise (RequestError if response.is_client_error else RimuruError)(_shown(message))


def _shown(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r", ""))
