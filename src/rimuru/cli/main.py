"""The `rimuru` command. Commands import what is slow only when they run, so that `--help` is quick."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence

from rimuru.cli import bench, chat, doctor, plan, profile, run_batch, serve, vllm_flags
from rimuru.cli.config_file import ConfigFileParser
from rimuru.errors import RimuruError
from rimuru.utils.version import own_version

_COMMANDS = {
    "serve": (serve, "serve a model through OpenAI's API"),
    "chat": (chat, "talk to a model, or to a running server"),
    "run-batch": (run_batch, "answer a file of requests in OpenAI's batch format"),
    "bench": (bench, "measure speed"),
    "plan": (plan, "say which models fit and how fast they would run"),
    "profile": (profile, "record which experts a dataset uses"),
    "doctor": (doctor, "report what this machine offers, and what to change"),
}
_WRITE_REMEDIES = {
    errno.ENOSPC: "make room, or send the output elsewhere",
    errno.EDQUOT: "make room, or send the output elsewhere",
    errno.EPIPE: "the program that read the output has ended",
}


def build_parser() -> argparse.ArgumentParser:
    parser = ConfigFileParser(
        prog="rimuru", description="Serves Mixture-of-Experts models on GPUs that are too small for them."
    )
    parser.add_argument("--version", "-v", action="version", version=f"rimuru {own_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=summary))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args([*vllm_flags.respell(sys.argv[1:] if arguments is None else arguments)])
    try:
        status = _COMMANDS[args.command][0].run(args)
        print(end="", flush=True)  # so that a full disk is found here, and not while exiting
        return status
    except RimuruError as error:
        print(f"rimuru: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if error.errno not in _WRITE_REMEDIES:
            raise
        print(f"rimuru: error: Cannot write ({error}): {_WRITE_REMEDIES[error.errno]}", file=sys.stderr)
        _drop_unwritten_output()
        return 1


def _drop_unwritten_output() -> None:
    """Python would try it again while exiting, and report that too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
