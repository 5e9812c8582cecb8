"""The flags of `rimuru serve` that make its `ServerSettings`."""

import argparse
import dataclasses
import os

from rimuru.cli.values import json_object
from rimuru.server.settings import ServerSettings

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
        ("--chat-template", str, "TEMPLATE", "a Jinja file, or the template itself (default: the model's)"),
        ("--default-chat-template-kwargs", json_object, "JSON", "variables for the chat template"),
        (
            "--generation-config",
            str,
            "SOURCE",
            "sampling defaults: auto (the model's), vllm (none), a folder",
        ),
        ("--override-generation-config", json_object, "JSON", "changes to those defaults"),
        ("--max-queued-requests", int, "N", "the most replies that run or wait; more get status 429"),
    ):
        api.add_argument(name, type=parse, metavar=metavar, help=text)


def server_settings(args: argparse.Namespace) -> ServerSettings:
    fields = (field.name for field in dataclasses.fields(ServerSettings))
    return ServerSettings(
        model_names=tuple(args.served_model_name or [args.model]),
        api_keys=tuple(args.api_key or filter(None, [os.environ.get(KEY_VARIABLE)])),
        **{name: getattr(args, name) for name in fields if name in args},
    )
