"""Tries an all-reduce between the cards before anything is loaded. Consumer cards often hang in it.

A process that hangs there cannot recover, and NCCL reads its settings once. So each rank tries in a child.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from rimuru.checkpoint.source import Shard
from rimuru.distributed.collectives import join_group
from rimuru.distributed.links import Links
from rimuru.distributed.rendezvous import Rendezvous
from rimuru.errors import StartupError
from rimuru.utils.children import start_program

logger = logging.getLogger(__name__)

TRIAL_SECONDS = 60  # the child's start included
_NO_PEER_TO_PEER = "NCCL_P2P_DISABLE"
_VALUES = 1 << 20  # enough to leave NCCL's protocol for small messages


def choose_transport(links: Links, attempt: Callable[[str], bool]) -> None:
    """Leaves in the environment what works on every rank. `attempt` takes a name that is the attempt's."""
    if all(links.gather(attempt("direct"))):
        return
    if not all(links.gather(os.environ.get(_NO_PEER_TO_PEER) == "1")):
        os.environ[_NO_PEER_TO_PEER] = "1"
        if all(links.gather(attempt("staged"))):
            if links.rank == 0:
                logger.warning(
                    "An all-reduce between the cards hung or failed, and works with %s=1, through host RAM. "
                    "Going on with that; set it yourself to start sooner",
                    _NO_PEER_TO_PEER,
                )
            return
    raise StartupError(
        f"an all-reduce between the cards failed or took over {TRIAL_SECONDS} s, even with "
        f"{_NO_PEER_TO_PEER}=1: start with NCCL_DEBUG=INFO to see why. In a container, raise --shm-size"
    )


def all_reduce_works(
    rendezvous: Rendezvous, shard: Shard, backend: str, device: torch.device, name: str
) -> bool:
    arguments = json.dumps([rendezvous, shard, backend, str(device), name])
    with start_program(__name__, arguments, stdin=subprocess.PIPE) as child:
        try:
            return child.wait(TRIAL_SECONDS) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            child.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    place, part, backend, device, name = json.loads(sys.argv[1])
    rendezvous, shard = Rendezvous(*place), Shard(*part)
    join_group(rendezvous.store(f"probe/{name}"), rendezvous, shard, backend, torch.device(device))
    # Where peer-to-peer transfers are broken, they may also end with the wrong values.
    right = True
    for count in (8, _VALUES):
        values = torch.full((count,), shard.rank + 1.0, device=device)
        dist.all_reduce(values)
        right &= bool((values == shard.size * (shard.size + 1) // 2).all())
    dist.destroy_process_group()
    os._exit(0 if right else 1)


if __name__ == "__main__":
    _main()
