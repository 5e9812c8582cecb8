"""`Peers` on `torch.distributed`: NCCL between cards, and gloo between CPUs or ranks that share a card."""

import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rimuru.checkpoint.source import Shard
from rimuru.distributed.links import Links
from rimuru.distributed.rendezvous import PATIENCE, Rendezvous, interface_variables
from rimuru.errors import EngineError, StartupError
from rimuru.utils.children import environment

_CALL_SECONDS = 1  # a call that has not returned by then is waiting for the lost rank


def join_group(
    store: dist.Store, rendezvous: Rendezvous, shard: Shard, backend: str, device: torch.device
) -> None:
    """Makes this process's default group."""
    if dist.is_initialized():
        raise StartupError(
            "this process already has a torch.distributed group: close the LLM or destroy the group that "
            "made it, or use tensor_parallel_size=1"
        )
    card = device if backend == "nccl" else None  # NCCL then connects now, and not in a graph's capture
    if card is not None:
        torch.cuda.set_device(card)
    with environment(interface_variables(rendezvous)):
        dist.init_process_group(
            backend, store=store, rank=shard.rank, world_size=shard.size, timeout=PATIENCE, device_id=card
        )


class Collectives:
    """For the default group, which it ends when it is closed. Graphs that hold its calls must go first."""

    def __init__(self, links: Links, alike: bool) -> None:
        """`alike` ranks compute the same bits from the same inputs."""
        self.size, self._links, self._alike = dist.get_world_size(), links, alike
        self.capturable = dist.get_backend() == "nccl"
        self._in_call = threading.Lock()
        if self.capturable:
            links.on_failure.append(self._abort)

    def all_reduce_sum(self, values: Tensor) -> None:
        self._reduce(values, dist.ReduceOp.SUM)

    def all_reduce_max(self, values: Tensor) -> None:
        self._reduce(values, dist.ReduceOp.MAX)

    def make_identical(self, values: Tensor) -> None:
        if not self._alike:
            self.all_reduce_max(values)

    def close(self) -> None:
        if self._abort in self._links.on_failure:
            self._links.on_failure.remove(self._abort)
        if self._links.failure is None:
            if self.capturable:
                _free_graphs_in_tracebacks()
            dist.destroy_process_group()
            return
        with suppress(RuntimeError):
            self._abort(self._links.failure)
        with suppress(RuntimeError):
            dist.destroy_process_group()

    def _reduce(self, values: Tensor, operation: Any) -> None:
        staged = values if self.capturable else values.cpu()
        try:
            with self._in_call:
                self._links.check()
                dist.all_reduce(staged, operation)
        except RuntimeError as error:
            raise self._links.explain(EngineError(f"The ranks' all-reduce failed: {error}")) from error
        if staged is not values:
            values.copy_(staged)

    def _abort(self, _error: object) -> None:
        """NCCL's kernels would wait for the lost rank for ever.

        An abort holds the group's locks until the graphs are gone. So the thread that will release those
        must not be on its way into a call.
        """
        if self.capturable and (group := dist.group.WORLD) is not None:
            _free_graphs_in_tracebacks()
            if self._in_call.acquire(timeout=_CALL_SECONDS):
                self._in_call.release()
            group.abort()


def _free_graphs_in_tracebacks() -> None:
    """NCCL ends only after every graph that holds its calls, and the frames that an error left keep some."""
    error = sys.exception()
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
