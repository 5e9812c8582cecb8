"""The life of a rank other than the first. Torch is imported only once the link to that is being watched."""

from __future__ import annotations

import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.distributed import torchrun
from rimuru.distributed.links import Links
from rimuru.distributed.rendezvous import Rendezvous
from rimuru.errors import EngineError, RimuruError, StartupError
from rimuru.utils.children import ignore_signals
from rimuru.utils.gc import calm_collector
from rimuru.utils.logs import log_to_stderr

if TYPE_CHECKING:
    from rimuru.distributed.group import Ranks

logger = logging.getLogger(__name__)


def run_as_child(rank: int, descriptor: int) -> None:
    """Rank 0 has started this process, alone holds the socket's other end, and shows the user any error."""
    ignore_signals()
    log_to_stderr(rank)
    links = Links(rank, {0: socket.socket(fileno=descriptor)}, [lambda error: os._exit(1)])
    with _reporting(links):
        rendezvous, source, config, log_level = pickle.loads(bytes.fromhex(links.receive()))
        logging.getLogger("rimuru").setLevel(log_level)
        _join(links, rendezvous, source, config)


def run_under_torchrun(rank: int, open_source: Callable[[], ModelSource], config: EngineConfig) -> None:
    rendezvous = torchrun.rendezvous()
    links = Links(rank, {0: torchrun.reach_leader(rendezvous, rank)}, [partial(_show_and_exit, rank)])
    ignore_signals()
    with _reporting(links):
        _join(links, rendezvous, open_source(), config)


def follow(ranks: Ranks, source: ModelSource, config: EngineConfig) -> None:
    """Loads this rank's slice, and runs it until rank 0 closes its engine."""
    from rimuru.engine.builder import assemble
    from rimuru.engine.ranks.runners import FollowingRunner

    with ExitStack() as resources, _reporting(ranks.links):
        runner = assemble(source, config, resources, ranks).runner
        assert isinstance(runner, FollowingRunner)
        calm_collector()  # a full collection here would hold up every rank
        runner.follow()


def _join(links: Links, rendezvous: Rendezvous, source: ModelSource, config: EngineConfig) -> None:
    from rimuru.distributed.group import form_ranks

    with ExitStack() as resources, _reporting(links):
        ranks = form_ranks(links, rendezvous, config, resources)
        follow(ranks, source, config)
        links.close()


@contextmanager
def _reporting(links: Links) -> Iterator[None]:
    """Ends the process as another rank's failure would: cleaning up could wait for ever on a collective."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, RimuruError):
            logger.exception("This rank failed")
        kind = StartupError if isinstance(error, StartupError) else EngineError
        cause = error if isinstance(error, RimuruError) else f"{type(error).__name__}: {error}"
        links.close(report := kind(f"Rank {links.rank}: {cause}"))
        for respond in links.on_failure:
            respond(links.failure or report)
        raise


def _show_and_exit(rank: int, error: RimuruError) -> NoReturn:
    logger.error("%s", str(error).removeprefix(f"Rank {rank}: "))  # each line of the log names the rank
    os._exit(1)
