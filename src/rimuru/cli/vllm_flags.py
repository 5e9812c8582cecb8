"""The flags in vLLM's launch scripts that are not Rimuru's own, and what becomes of each."""

import argparse
import logging
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rimuru import config
from rimuru.errors import StartupError

logger = logging.getLogger(__name__)


class Foreign(NamedTuple):
    """`flags` lists each with its spellings, as in `--long/-short=`.

    `=` marks a flag that takes values. Any other is a switch, and has a `--no-` form.
    """

    flags: str
    reason: str
    harmless: tuple[str, ...] = ()  # of a refused flag: the values that ask for what Rimuru does anyway


IGNORED = (
    Foreign(
        "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning",
        "tool calls and reasoning are detected from the chat template",
    ),
    Foreign(
        "--pipeline-parallel-size/-pp= --data-parallel-size/-dp= "
        "--enable-expert-parallel/-ep --distributed-executor-backend= --disable-custom-all-reduce",
        "--tensor-parallel-size is the one way in which Rimuru spreads a model",
    ),
    Foreign(
        "--cpu-offload-gb= --kv-cache-memory-bytes= --num-gpu-blocks-override= --block-size=",
        "experts and requests share one pool, which --device-memory bounds",
    ),
    Foreign("--swap-space= --kv-offloading-backend=", "--kv-offloading-size sets the host RAM for requests"),
    Foreign(
        "--enable-chunked-prefill --async-scheduling --num-scheduler-steps=",
        "prompts are always read in chunks, and steps are planned ahead",
    ),
    Foreign(
        "--attention-backend= --compilation-config/-cc= --max-seq-len-to-capture= --cuda-graph-sizes= "
        "--max-cudagraph-capture-size= --mamba-cache-mode= --guided-decoding-backend=",
        "the engine has one way of doing this",
    ),
    Foreign("--speculative-config=", "Rimuru does not speculate, which changes only the speed"),
    Foreign("--trust-remote-code", "a checkpoint's code is never run"),
    Foreign(
        "--language-model-only --limit-mm-per-prompt= --mm-encoder-tp-mode= --mm-processor-cache-type= "
        "--mm-processor-cache-gb=",
        "only the language model is served",
    ),
    Foreign("--enable-prompt-tokens-details", "usage always counts cached tokens"),
    Foreign(
        "--disable-log-stats --max-log-len= --uvicorn-log-level=",
        "statistics and requests' text are not logged; /metrics has the figures",
    ),
)

REFUSED = (
    Foreign("--tokenizer= --tokenizer-revision=", "the model's own tokenizer is used"),
    Foreign("--tokenizer-mode=", "the model's own tokenizer is used", ("auto", "hf", "slow")),
    Foreign(
        "--load-format=", "weights are read from safetensors", ("auto", "safetensors", "fastsafetensors")
    ),
    Foreign("--config-format=", "the model is described by its config.json", ("auto", "hf")),
    Foreign("--rope-scaling= --rope-theta=", "--hf-overrides sets this"),
    Foreign("--enable-lora --lora-modules= --max-loras= --max-lora-rank=", "adapters must be merged first"),
    Foreign("--task= --runner=", "Rimuru only generates text", ("auto", "generate")),
    Foreign("--logits-processors= --structured-outputs-config=", "only requests steer sampling"),
    Foreign("--logprobs-mode=", "logprobs are the model's own", ("raw_logprobs",)),
    Foreign("--max-logprobs=", "a request may ask for up to 20", ("20",)),
    Foreign("--scheduling-policy=", "requests have no priorities", ("fcfs",)),
    Foreign("--chat-template-content-format=", "templates get content as a string", ("auto", "string")),
    Foreign("--response-role=", "replies are the assistant's", ("assistant",)),
    Foreign(
        "--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --middleware= --uds=",
        "the server speaks plain HTTP on a port, and leaves the rest to a reverse proxy",
    ),
    Foreign("--enable-sleep-mode", "there are no routes for sleeping"),
    Foreign("--headless --kv-transfer-config=", "a server works alone"),
    Foreign("--config=", "settings are given as flags"),
)

# The hub's client reads these when the engine's process imports it.
_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
_DTYPES = {"half": "float16", "float": "float32"}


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
    group.add_argument("--hf-token", metavar="TOKEN", help="for the hub (default: $HF_TOKEN)")
    # It takes no value, so the word after it is read as MODEL.
    group.add_argument("--model", action="store_true", dest="model_is_flagged", help=argparse.SUPPRESS)
    for entry in (*IGNORED, *REFUSED):
        for flag in entry.flags.split():
            spellings, is_switch = flag.removesuffix("=").split("/"), not flag.endswith("=")
            group.add_argument(
                *spellings,
                *[f"--no-{spellings[0][2:]}"] * is_switch,
                action=_Note,
                nargs=0 if is_switch else "+" if flag == "--lora-modules=" else 1,
                const=entry,
                dest="foreign_flags",
                help=argparse.SUPPRESS,
            )


def respell(arguments: Iterable[str]) -> Iterator[str]:
    """vLLM also takes underscores in a flag's name."""
    for argument in arguments:
        if argument.startswith("--model="):
            yield from argument.split("=", 1)
        else:
            yield re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), argument)


def engine_values(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments, with our names for vLLM's values."""
    return vars(args) | ({"dtype": _DTYPES.get(args.dtype, args.dtype)} if "dtype" in args else {})


def apply(args: argparse.Namespace) -> None:
    """Names every refused flag at once, so that a script is mended in one go."""
    given: list[_Given] = vars(args).get("foreign_flags", [])
    if refused := [flag for flag in given if not _is_harmless(flag, args)]:
        raise StartupError("; ".join(map(_refusal, refused)))
    for flag in given:
        logger.warning("Ignoring %s: %s", flag.spelling, flag.entry.reason)
    for name, variable in _VARIABLES.items():
        if name in args:
            if not (value := getattr(args, name)):
                raise StartupError(f"{config.flag(name)} is empty: give a value, or drop it")
            os.environ[variable] = value


def _is_harmless(flag: _Given, args: argparse.Namespace) -> bool:
    if flag.entry in IGNORED or flag.spelling.startswith("--no-"):
        return True
    own = {"--tokenizer": args.model, "--tokenizer-revision": args.revision or "main"}.get(flag.spelling)
    return any(value == own or value.lower() in flag.entry.harmless for value in flag.values)


def _refusal(flag: _Given) -> str:
    others = f", or give {' or '.join(flag.entry.harmless)}" if flag.entry.harmless else ""
    return f"{flag.spelling} is refused, since {flag.entry.reason}: drop it{others}"
