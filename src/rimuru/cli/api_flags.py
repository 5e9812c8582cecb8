"""The flags of `rimuru serve` that make its `ServerSettings`."""

import argparse
import dataclasses
import json
import os
from contextlib import suppress
from typing import Any

from rimuru.cli.values import MergeObjects, file_path, json_object
from rimuru.server.settings import ServerSettings
from rimuru.text.images.settings import ImageSettings

# A launch script that sets this counts on a guarded server.
KEY_VARIABLE = "VLLM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # An absent flag leaves the default to `ServerSettings`, which also checks every value.
    api = parser.add_argument_group("API", argument_default=argparse.SUPPRESS)
    api.add_argument(
        "--served-model-name",
        nargs="+",
        default=None,
        metavar="NAME",
        help="the model's names in the API (default: MODEL)",
    )
    api.add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        default=None,
        metavar="KEY",
        help=f"requests must bring one of these (default: ${KEY_VARIABLE}, or none is needed)",
    )
    for name, parse, metavar, text in (
        (
            "--api-key-file",
            file_path,
            "FILE",
            "a NAME and a KEY on each line; read again whenever it changes",
        ),
        ("--chat-template", str, "TEMPLATE", "a Jinja file, or the template itself (default: the model's)"),
        ("--default-chat-template-kwargs", json_object, "JSON", "variables for the chat template"),
        (
            "--generation-config",
            str,
            "SOURCE",
            "sampling defaults: auto (the model's), vllm (none), a folder",
        ),
        ("--override-generation-config", json_object, "JSON", "changes to those defaults"),
        ("--limit-mm-per-prompt", json_object, "JSON", 'the most images in a request, as in {"image": 4}'),
        (
            "--mm-processor-kwargs",
            json_object,
            "JSON",
            "images' size: max_pixels, or Gemma's max_soft_tokens",
        ),
        ("--max-queued-requests", int, "N", "the most replies that run or wait; more get status 429"),
        ("--shutdown-timeout", float, "SECONDS", "how long open requests may go on after SIGTERM"),
        ("--health-timeout", float, "SECONDS", "the longest step before /health gives 503"),
        ("--sleep-idle-seconds", float, "SECONDS", "give the GPU back after this long, until a request"),
        ("--root-path", _root_path, "PATH", "the prefix under which a proxy serves the routes"),
        ("--allowed-origins", _json_strings, "JSON", "the pages that may call the API (default: none)"),
        ("--allowed-methods", _json_strings, "JSON", "the methods that those may use (default: all)"),
        ("--allowed-headers", _json_strings, "JSON", "the headers that those may send (default: all)"),
    ):
        action = MergeObjects if parse is json_object else "store"
        api.add_argument(name, type=parse, action=action, metavar=metavar, help=text)
    api.add_argument("--max-num-queued-reqs", type=int, dest="max_queued_requests", help=argparse.SUPPRESS)
    api.add_argument(
        "--allowed-hosts",
        nargs="+",
        action="extend",
        type=_host_names,
        metavar="NAME",
        help="the host names that a proxy may forward to a server on loopback without a key",
    )
    api.add_argument(
        "--allowed-media-domains",
        nargs="+",
        action="extend",
        type=_host_names,
        metavar="NAME",
        help="the hosts that images may be fetched from (default: none, so clients send data URLs)",
    )
    api.add_argument(
        "--allow-credentials", action=argparse.BooleanOptionalAction, help="let those pages send cookies"
    )
    api.add_argument(
        "--enable-sleep-mode",
        action=argparse.BooleanOptionalAction,
        help="let POST /sleep give the GPU's memory back until POST /wake_up",
    )
    api.add_argument(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        help="log one line for each request, without its text (default: on)",
    )
    api.add_argument(
        "--disable-log-requests",
        "--disable-uvicorn-access-log",
        action="store_false",
        dest="enable_log_requests",
        help=argparse.SUPPRESS,
    )
    api.add_argument(
        "--no-disable-log-requests",
        "--no-disable-uvicorn-access-log",
        action="store_true",
        dest="enable_log_requests",
        help=argparse.SUPPRESS,
    )


def server_settings(args: argparse.Namespace) -> ServerSettings:
    return ServerSettings(
        model_names=tuple(args.served_model_name or [args.model]),
        api_keys=tuple(args.api_key or filter(None, [os.environ.get(KEY_VARIABLE)])),
        images=ImageSettings(**_given(args, ImageSettings, "allowed_media_domains")),
        **_given(args, ServerSettings, "allowed_hosts"),
    )


def _given(args: argparse.Namespace, kind: type, hosts: str) -> dict[str, Any]:
    """The fields of `kind` that have a flag. The field `hosts` comes as a list of names for each word."""
    given = {each.name: getattr(args, each.name) for each in dataclasses.fields(kind) if each.name in args}
    return given | {hosts: tuple(name for names in given.get(hosts, ()) for name in names)}


def _root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def _host_names(text: str) -> list[str]:
    """One name, several with commas between, or a JSON list as for `--allowed-origins`."""
    names = _json_strings(text) if text.startswith("[") else text.split(",")
    return [name.strip().lower().removesuffix(".") for name in names]


def _json_strings(text: str) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(text), list) and all(isinstance(each, str) for each in values):
            return tuple(values)
    raise argparse.ArgumentTypeError("""give a JSON list of strings, such as '["*"]'""")
