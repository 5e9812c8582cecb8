"""Writes a stand-in to disk, so that loading, and other engines, can be timed on it.

Routing and replies are the stand-in's own. Quantised experts and projections are random codes.
"""

import argparse
from contextlib import closing
from pathlib import Path

from benchmarks.write_standin.as_gguf import write_gguf
from benchmarks.write_standin.as_safetensors import write_safetensors
from rimuru.checkpoint.standin.source import StandIn
from rimuru.errors import StartupError


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("standin", help="such as standin:qwen3-30b-a3b:12")
    parser.add_argument(
        "target", type=Path, help="a new file that ends in .gguf, or a new folder for safetensors"
    )
    args = parser.parse_args(arguments)
    if args.target.exists():
        parser.error(f"{args.target} exists already")
    try:
        source = StandIn(args.standin)
    except StartupError as error:
        parser.error(str(error))
    if source.spec().family in (
        "gemma4",
        "qwen4_exp",
        "minimax_m2",
        "nemotron_h",
        "glm4_moe_lite",
        "glm5_next",
        "deepseek_v3",
        "deepseek_v4",
    ):
        parser.error("This family's stand-ins cannot be written: serve them by name")
    with closing(source.open()) as weights:
        (write_gguf if args.target.suffix == ".gguf" else write_safetensors)(source, weights, args.target)


if __name__ == "__main__":
    main()
