"""Rank 0's side of the start: it starts the other ranks itself, or is joined by those of `torchrun`."""

import logging
import pickle
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.distributed import torchrun
from rimuru.distributed.group import Ranks, form_ranks
from rimuru.distributed.links import Links
from rimuru.distributed.placement import own_device
from rimuru.distributed.rendezvous import Rendezvous, host_rendezvous
from rimuru.errors import EngineError, RimuruError
from rimuru.utils.children import responses_to_failure, start_program

logger = logging.getLogger(__name__)

FOLLOWER = "rimuru.engine.ranks"  # the program
_EXIT_SECONDS = 3


def check_size(source: ModelSource, config: EngineConfig) -> None:
    slice_spec(as_served(source, config).spec(), config.tensor_parallel_size)


@contextmanager
def own_ranks(source: ModelSource, config: EngineConfig) -> Iterator[Ranks]:
    """On this machine. No process is left when the block ends."""
    if (size := config.tensor_parallel_size) == 1:
        yield Ranks()
        return
    check_size(source, config)
    own_device(config.device, list(range(size)), 0)
    rendezvous, _store = host_rendezvous()
    with ExitStack() as resources:
        children: list[subprocess.Popen[bytes]] = []
        resources.callback(_end, children)
        connections = {}
        for rank in range(1, size):
            connections[rank], theirs = socket.socketpair()
            with theirs:
                children.append(start_program(FOLLOWER, rank, theirs.fileno(), pass_fds=[theirs.fileno()]))
        # A source is any object, so it is pickled. Only our own children, over their socket pairs, read that.
        start = pickle.dumps((rendezvous, source, config, logging.getLogger("rimuru").getEffectiveLevel()))
        yield resources.enter_context(_leading(connections, rendezvous, config, start.hex()))


@contextmanager
def torchrun_ranks(source: ModelSource, config: EngineConfig) -> Iterator[Ranks]:
    check_size(source, config)
    rendezvous = torchrun.rendezvous()
    logger.info("Waiting for torchrun's other ranks")
    with _leading(
        torchrun.accept_followers(rendezvous, config.tensor_parallel_size), rendezvous, config
    ) as ranks:
        yield ranks


@contextmanager
def _leading(
    connections: dict[int, socket.socket],
    rendezvous: Rendezvous,
    config: EngineConfig,
    first_message: str | None = None,
) -> Iterator[Ranks]:
    with ExitStack() as resources:
        links = Links(0, connections, responses_to_failure)
        resources.callback(links.close)
        try:
            if first_message is not None:
                links.send(first_message)
            yield form_ranks(links, rendezvous, config, resources)
        except BaseException as error:  # the others must hear of it before the group is closed
            links.close(
                error if isinstance(error, RimuruError) else EngineError(f"Rank 0 ended with {error!r}")
            )
            raise


def _end(children: list["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        child.wait()
