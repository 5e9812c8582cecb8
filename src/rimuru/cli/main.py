"""The `rimuru` command. Commands import what is slow only when they run, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence

from rimuru.cli import bench, chat, plan, profile, serve, vllm_flags
from rimuru.errors import RimuruError

_COMMANDS = {
    "serve": (serve, "serve a model through OpenAI's API"),
    "chat": (chat, "talk to a running server"),
    "bench": (bench, "measure speed"),
    "plan": (plan, "say whether a model fits and how fast it would run"),
    "profile": (profile, "record which experts a dataset uses"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rimuru", description="Serves Mixture-of-Experts models on GPUs that are too small for them."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares it.
        command.add_arguments(commands.add_parser(name, help=summary, allow_abbrev=False))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args([*vllm_flags.respell(sys.argv[1:] if arguments is None else arguments)])
    try:
        return _COMMANDS[args.command][0].run(args)
    except RimuruError as error:
        print(f"rimuru: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
