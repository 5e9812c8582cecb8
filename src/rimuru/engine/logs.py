"""One log format for the server's process and the engine's."""

import logging


def log_to_stderr(rank: int | None = None) -> None:
    origin = f"Rank {rank}: " if rank else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {origin}%(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("rimuru").setLevel(logging.INFO)
