"""One group of ranks for many engines, with this process as rank 0."""

import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from rimuru.checkpoint.opening import open_model
from rimuru.config import EngineConfig
from rimuru.engine.ranks import launcher
from tests.support import rank_follower
from tests.support.engines import harsh_config, harsh_engine, logprob_table
from tests.support.rank_follower import Account, under


class Group:
    def __init__(self, ranks, settings):
        self.ranks, self.size, self._settings = ranks, ranks.shard.size, settings
        self.accounts = []  # of every rank, once an engine has closed

    @contextmanager
    def engine(self, folder, conditions=(), restless=True, last_rank=None, **settings):
        """A harsh one. `conditions` name functions of `rank_follower`. `last_rank` is settings too."""
        settings = self._settings | settings
        configs = [harsh_config(**settings)] * (self.size - 1) + [
            harsh_config(**settings | (last_rank or {}))
        ]
        links = self.ranks.links
        links.send(pickle.dumps((open_model(str(folder)), configs, conditions)).hex())
        runner = None
        try:
            with (
                under(conditions, rank=0),
                harsh_engine(folder, restless, nullcontext(self.ranks), **settings) as engine,
            ):
                runner = engine._runner
                yield engine
        finally:
            if runner is not None:
                others = (Account(**links.receive(rank)) for rank in range(1, self.size))
                self.accounts = [Account.of(runner), *others]


@contextmanager
def group_of(size, device="cpu", **settings):
    settings |= {"tensor_parallel_size": size, "device": device}
    with (
        mock.patch.multiple(launcher, FOLLOWER=rank_follower.__name__, check_size=mock.DEFAULT),
        launcher.own_ranks(None, EngineConfig(**settings)) as ranks,
    ):
        yield Group(ranks, settings)
        ranks.links.send(None)


def largest_difference(replies, others):
    """Between the log-probabilities of two engines, which must have chosen the same tokens."""
    if [[event.token for event in reply] for reply in replies] != [
        [e.token for e in reply] for reply in others
    ]:
        return torch.inf
    tables = (torch.cat([logprob_table(reply) for reply in each]) for each in (replies, others))
    return float(torch.sub(*tables).abs().nan_to_num(torch.inf).max())
