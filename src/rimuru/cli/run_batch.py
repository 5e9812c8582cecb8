"""`rimuru run-batch`."""

import argparse
import dataclasses
import logging
import os
from pathlib import Path

from rimuru.cli import api_flags, serve
from rimuru.cli.engine_flags import engine_config
from rimuru.cli.values import file_path
from rimuru.config import flag
from rimuru.errors import StartupError
from rimuru.server.settings import ServerSettings

logger = logging.getLogger(__name__)

SOME_LINES_FAILED = 3  # the exit status
_MAX_INFLIGHT = 1 << 16
# The settings that change replies. Results that were made with other values are not this batch's.
_SERVER_IDENTITY = (
    "chat_template",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
)
_ENGINE_IDENTITY = ("dtype", "quantization", "dense_quantization", "kv_cache_dtype", "seed")
_USED_SETTINGS = {
    *_SERVER_IDENTITY,
    "model",
    "model_names",
    "images",
    "max_queued_requests",
    "health_timeout",
}
# These are taken, so that one set of flags does for `serve` too, and for vLLM's `run-batch`.
_UNUSED_FLAGS = {field.name for field in dataclasses.fields(ServerSettings)} - _USED_SETTINGS | {
    "api_key",
    "host",
    "port",
    "url",
    "enable_metrics",
    "output_tmp_dir",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, metavar="IN", help="requests, one on each line")
    parser.add_argument(
        "-o", "--output-file", required=True, metavar="OUT", help="results; those that it has are not redone"
    )
    parser.add_argument(
        "--max-inflight",
        type=int,
        default=1024,
        metavar="N",
        help="the most lines that run or wait in the engine (default: %(default)s)",
    )
    serve.add_arguments(parser)
    parser.add_argument("--url")
    parser.add_argument("--output-tmp-dir")
    parser.add_argument("--enable-metrics", action="store_true")
    for action in parser._actions:
        if action.dest in _UNUSED_FLAGS:
            action.default = action.help = argparse.SUPPRESS


def run(args: argparse.Namespace) -> int:
    unused = sorted(_UNUSED_FLAGS.intersection(vars(args)))
    args = argparse.Namespace(**{name: value for name, value in vars(args).items() if name not in unused})
    args.api_key = None
    settings = dataclasses.replace(api_flags.server_settings(args), api_keys=(), enable_log_requests=False)
    source, target = _path(args.input_file, "/dev/stdin"), _path(args.output_file, "/dev/stdout")
    if not 1 <= args.max_inflight <= _MAX_INFLIGHT:
        raise StartupError(f"--max-inflight is {args.max_inflight}: give 1 to {_MAX_INFLIGHT}")
    if (launch := serve.lead_or_follow(args, engine_config(args))) is None:
        return 0
    for name in unused:
        logger.warning("Ignoring %s: a batch opens no port, and works on local files", flag(name))

    from rimuru.server.batch.job import BatchJob, check_model_names
    from rimuru.server.batch.lines import digest_of, read_lines
    from rimuru.server.batch.results import ResultFile

    lines = read_lines(source)
    check_model_names(lines, settings)
    identity = digest_of(
        os.path.realpath(args.model) if os.path.exists(args.model) else args.model,
        args.revision,
        args.hf_overrides,
        *(getattr(settings, name) for name in _SERVER_IDENTITY),
        *(getattr(launch.config, name) for name in _ENGINE_IDENTITY),
        settings.images.mm_processor_kwargs,
    )
    with ResultFile(target, lines, identity[:8]) as results:
        job = BatchJob(lines, results, args.max_inflight)
        job.run(launch, settings)
    return SOME_LINES_FAILED if job.failures else 0


def _path(name: str, standard: str) -> Path:
    if name.startswith(("http://", "https://")):
        raise StartupError(
            "A batch reads and writes local files only: give paths, and move the files with curl"
        )
    return file_path(standard if name == "-" else name)
