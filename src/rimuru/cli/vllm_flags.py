"""Reads a launch line that was written for vLLM."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rimuru import config
from rimuru.errors import StartupError
from rimuru.foreign_flags import IGNORED, REFUSED
from rimuru.vllm_settings import HUB_VARIABLES, ForeignSetting, judge

FOREIGN_DEST = "foreign_flags"
_MODEL_FLAGS = ("--model", "-m", "--hf-repo", "-hf")  # all but the first are llama.cpp's alone
_FLAG = re.compile(r"(?P<name>--?[a-zA-Z][\w-]*)(?:\.(?P<keys>[\w.-]+\+?))?(?:=(?P<value>.*))?", re.DOTALL)


class _Note(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, spelling: Any = None) -> None:
        if len(values) != 1:
            value = values or not spelling.startswith("--no-")
        else:
            value = keys if isinstance(keys := _json_or_text(values[0]), dict) else values[0]
        vars(args).setdefault(self.dest, []).append(ForeignSetting(spelling, value, self.const))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "vLLM's flags",
        "Its other flags are ignored with a notice where that is harmless, and refused where it is not.",
        argument_default=argparse.SUPPRESS,
    )
    group.add_argument("--download-dir", metavar="FOLDER", help="the hub's cache (default: $HF_HUB_CACHE)")
    group.add_argument("--hf-token", nargs="?", metavar="TOKEN", help="for the hub (default: $HF_TOKEN)")
    # It takes no value, so the word after it is read as MODEL.
    group.add_argument(*_MODEL_FLAGS, action="store_true", dest="model_is_flagged", help=argparse.SUPPRESS)
    for entry in (*IGNORED, *REFUSED):
        for flag in entry.flags.split():
            spellings, is_switch = flag.rstrip("=+").split("/"), not flag.endswith(("=", "+"))
            group.add_argument(
                *spellings,
                *[f"--no-{spellings[0][2:]}"] * is_switch,
                action=_Note,
                nargs=0 if is_switch else "+" if flag.endswith("+") else 1,
                const=entry,
                dest=FOREIGN_DEST,
                help=argparse.SUPPRESS,
            )


def respell(arguments: Iterable[str]) -> Iterator[str]:
    """vLLM also takes underscores in a flag's name, `-O3`, and `--flag.key value` for a key of its JSON."""
    words = iter(arguments)
    for word in words:
        if not (match := _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word))):
            yield word
            continue
        name, keys, value = match["name"].replace("_", "-"), match["keys"], match["value"]
        if keys and (value := next(words, None) if value is None else value) is not None:
            parsed = value.split(",") if keys.endswith("+") else _json_or_text(value)
            for key in reversed(keys.removesuffix("+").split(".")):
                parsed = {key: parsed}
            value = json.dumps(parsed)
        yield from [name] if value is None else [name, value] if name in _MODEL_FLAGS else [f"{name}={value}"]


def apply(args: argparse.Namespace) -> None:
    judge(vars(args).get(FOREIGN_DEST, []), args.model, args.revision)
    set_hub_variables(args)


def set_hub_variables(args: argparse.Namespace) -> None:
    """Must come before the hub's client is imported, which is when it reads them."""
    for name, variable in HUB_VARIABLES.items():
        if (value := getattr(args, name, None)) is not None:  # a bare --hf-token asks for the stored one
            if not value:
                raise StartupError(f"{config.flag(name)} is empty: give a value, or drop it")
            os.environ[variable] = value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
