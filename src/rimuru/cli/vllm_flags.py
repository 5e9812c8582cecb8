"""Reads a launch line that was written for vLLM."""

import argparse
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rimuru import config
from rimuru.cli.foreign_flags import IGNORED, REFUSED, Foreign
from rimuru.errors import StartupError

logger = logging.getLogger(__name__)

# The hub's client reads these when the engine's process imports it.
_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
_VALUES = {
    "dtype": {"half": "float16", "float": "float32"},
    "quantization": {
        "auto_awq": "awq",
        "auto_gptq": "gptq",
        "gpt_oss_mxfp4": "mxfp4",
        "experts_int8": "int8",
    },
}
_FLAG = re.compile(r"(?P<name>--?[a-zA-Z][\w-]*)(?:\.(?P<keys>[\w.-]+\+?))?(?:=(?P<value>.*))?", re.DOTALL)


class _Given(NamedTuple):
    spelling: str
    values: list[str]
    entry: Foreign


class _Note(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, spelling: Any = None) -> None:
        vars(args).setdefault(self.dest, []).append(_Given(spelling, values, self.const))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "vLLM's flags",
        "Its other flags are ignored with a notice where that is harmless, and refused where it is not.",
        argument_default=argparse.SUPPRESS,
    )
    group.add_argument("--download-dir", metavar="FOLDER", help="the hub's cache (default: $HF_HUB_CACHE)")
    group.add_argument("--hf-token", nargs="?", metavar="TOKEN", help="for the hub (default: $HF_TOKEN)")
    # It takes no value, so the word after it is read as MODEL.
    group.add_argument("--model", action="store_true", dest="model_is_flagged", help=argparse.SUPPRESS)
    for entry in (*IGNORED, *REFUSED):
        for flag in entry.flags.split():
            spellings, is_switch = flag.rstrip("=+").split("/"), not flag.endswith(("=", "+"))
            group.add_argument(
                *spellings,
                *[f"--no-{spellings[0][2:]}"] * is_switch,
                action=_Note,
                nargs=0 if is_switch else "+" if flag.endswith("+") else 1,
                const=entry,
                dest="foreign_flags",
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
        yield from [name] if value is None else [name, value] if name == "--model" else [f"{name}={value}"]


def engine_values(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments, with our names for vLLM's values."""
    given = vars(args)
    return given | {name: ours[given[name]] for name, ours in _VALUES.items() if given.get(name) in ours}


def apply(args: argparse.Namespace) -> None:
    """Names every refused flag at once, so that a script is mended in one go."""
    given: list[_Given] = vars(args).get("foreign_flags", [])
    if refused := [flag for flag in given if not _is_harmless(flag, args)]:
        raise StartupError("; ".join(map(_refusal, refused)))
    for spelling, reason in {flag.spelling: flag.entry.reason for flag in given}.items():
        logger.warning("Ignoring %s: %s", spelling, reason)
    for name, variable in _VARIABLES.items():
        if (value := getattr(args, name, None)) is not None:  # a bare --hf-token asks for the stored one
            if not value:
                raise StartupError(f"{config.flag(name)} is empty: give a value, or drop it")
            os.environ[variable] = value


def _is_harmless(flag: _Given, args: argparse.Namespace) -> bool:
    if flag.entry in IGNORED or flag.spelling.startswith("--no-"):
        return True
    own = {"--tokenizer": args.model, "--tokenizer-revision": args.revision or "main"}.get(flag.spelling)
    if len(flag.values) != 1:
        return False
    asked = keys if isinstance(keys := _json_or_text(flag.values[0]), dict) else [flag.values[0].lower()]
    return flag.values == [own] or set(asked) <= set(flag.entry.harmless.split())


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _refusal(flag: _Given) -> str:
    harmless = flag.entry.harmless.split() if flag.values else []
    others = f", or give {' or '.join(harmless)}" if harmless else ""
    return f"{flag.spelling} is refused, since {flag.entry.reason}: {flag.entry.remedy}{others}"
