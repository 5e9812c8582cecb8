"""`rimuru profile`."""

import argparse
from dataclasses import replace

from rimuru.cli import engine_flags
from rimuru.cli.values import file_path, token_count
from rimuru.errors import StartupError
from rimuru.utils.logs import log_to_stderr

DEFAULT_TOKENS = 100_000
MAX_TOKENS = 10_000_000
_ENGINE_FIELDS = ("device", "dtype", "quantization", "device_memory", "pool_memory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_flags.add_model_arguments(parser)
    parser.add_argument("--dataset", required=True, type=file_path, metavar="FILE", help="a ShareGPT file")
    parser.add_argument(
        "-o", "--output", required=True, type=file_path, metavar="PROFILE", help="the file to write"
    )
    parser.add_argument(
        "--tokens", type=token_count, metavar="N", help=f"the most tokens to read (default: {DEFAULT_TOKENS})"
    )
    engine_flags.add_engine_values(
        parser.add_argument_group("engine", argument_default=argparse.SUPPRESS), _ENGINE_FIELDS
    )


def run(args: argparse.Namespace) -> int:
    config, tokens = engine_flags.engine_config(args), DEFAULT_TOKENS if args.tokens is None else args.tokens
    if not 1 <= tokens <= MAX_TOKENS:
        raise StartupError(f"--tokens is {tokens}: use a number from 1 to {MAX_TOKENS}")
    log_to_stderr()

    from rimuru.experts.profiles.file import read_replaceable, write_profile
    from rimuru.text.sharegpt import read_conversations

    read_replaceable(args.output)
    conversations = read_conversations(args.dataset)

    from rimuru.engine.recording import record_profile

    source = engine_flags.open_source(args.model, args.revision, args.hf_overrides)
    profile = record_profile(source, replace(config, save_expert_profile=args.output), conversations, tokens)
    write_profile(args.output, profile)
    hottest = profile.order[: -(-len(profile.order) // 4)]
    share = profile.probabilities[hottest].sum() / profile.probabilities.sum()
    print(
        f"Wrote {args.output} from {profile.tokens} tokens: "
        f"the likeliest {len(hottest)} of {len(profile.order)} experts take {share:.0%} of the uses"
    )
    return 0
