"""Faults for the soak to find. Each is planted in the engine's process, before the engine opens."""

import itertools
from functools import partialmethod

from rimuru.engine.engine import Engine
from rimuru.engine.runner.runner import Runner
from rimuru.engine.runner.verifier import DraftVerifier
from rimuru.engine.sample.sampler import Sampler
from rimuru.experts.disk.store import DiskStore


def _around(owner, name):
    """The decorated function replaces that method, and takes it after `self`."""
    return lambda faulty: setattr(owner, name, partialmethod(faulty, getattr(owner, name)))


def _swap_two_experts():
    @_around(DiskStore, "read_pieces")
    def swapped(store, read_pieces, experts, *others):
        experts[8], experts[9] = experts[9], experts[8]
        read_pieces(store, experts, *others)


def _lose_restored_conv_state():
    @_around(Runner, "rearrange")
    def forgetful(runner, rearrange, plan):
        plan.restores.pop("conv", None)
        rearrange(runner, plan)


def _keep_a_wrong_draft_in_the_state():
    @_around(DraftVerifier, "advance_states")
    def too_far(verifier, advance_states, done):
        right = verifier.accepted.clone()
        verifier.accepted.add_(1).clamp_(max=verifier._spans[1])
        advance_states(verifier, done)
        verifier.accepted.copy_(right)


def _draw_the_runner_up():
    """In one step of a hundred. The reply goes on from it, so every log-probability is right."""
    steps = itertools.count(1)

    @_around(Sampler, "_draw")
    def careless(sampler, draw, logits, spans, changes, tokens):
        draw(sampler, logits, spans, changes, tokens)
        if next(steps) % 100 == 0:
            tokens[0] = logits[0].topk(2).indices[1]


def _before_each_abort(action):
    @_around(Engine, "abort")
    def faulty(engine, abort, request_id):
        if engine._scheduler.busy:
            action(engine)
        abort(engine, request_id)


def _leak_pages():
    _before_each_abort(lambda engine: engine._scheduler._allocator.allocate(conv=1))


def _leak_memory():
    kept = []
    _before_each_abort(lambda engine: kept.append(b"x" * (4 << 20)))


FAULTS = {
    "expert": _swap_two_experts,
    "state": _lose_restored_conv_state,
    "draft": _keep_a_wrong_draft_in_the_state,
    "token": _draw_the_runner_up,
    "page": _leak_pages,
    "memory": _leak_memory,
}
