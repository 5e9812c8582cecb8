"""Drafts that are known to be right or wrong, in place of the speculator's."""

import random
from contextlib import contextmanager
from unittest import mock

from rimuru.scheduler.plan import verified_rows
from rimuru.speculative import MAX_DRAFTS

RIGHT_SHARES = {"right": 1.0, "wrong": 0.0, "mixed": 0.7}


@contextmanager
def forced_drafts(engine, texts, kind, passes=0):
    """`texts` has each request's prompt and reply, by its number. It gets 0 to 7 drafts in each step."""
    draws, vocab = random.Random(0), engine.limits.vocab_size
    rows = verified_rows(engine._scheduler._limits.max_num_batched_tokens)

    def drafts_for(request, most):
        count = min(draws.randint(0, MAX_DRAFTS), request.limit - request.num_tokens - 1, most)
        right = texts[int(request.request_id)][request.num_tokens :][: max(count, 0)]
        return [(token + (draws.random() >= RIGHT_SHARES[kind])) % vocab for token in right]

    def propose(requests, slots, barred):
        return {request: drafts_for(request, rows // len(requests) - 1) for request in requests}, passes

    with mock.patch.multiple(engine.speculator, propose=propose, needs_tokens=True):
        yield


@contextmanager
def forced_head(engine, texts):
    """The head runs, and then most of its drafts are made right. The host does not learn of that."""
    draws, drafter = random.Random(0), engine._runner._drafter

    def draft(done, spans, *others, draft=drafter.draft):
        draft(done, spans, *others)
        passes, (_, positions, *_) = others[-1], drafter._rows
        for row, span in enumerate(spans):
            right = texts[int(span.request_id)][int(positions[row]) - passes + 2 :][:passes]
            for depth, token in enumerate(right):
                if draws.random() < RIGHT_SHARES["mixed"]:
                    drafter._drafts[depth, row] = drafter._latest[0][depth, row] = token

    with mock.patch.object(drafter, "draft", draft):
        yield


@contextmanager
def drafted(engine):
    """Lists (request, position of its last accepted row, drafts, logits of the last) for every step."""
    drafter, model, found = engine._runner._drafter, engine._runner._model, []

    def draft(done, spans, *others, draft=drafter.draft):
        draft(done, spans, *others)
        passes, (_, positions, ends, _) = others[-1], drafter._rows
        for row, span in enumerate(spans):
            position, states = int(positions[row]) - passes, drafter._states[row : row + 1]
            logits = None
            if states.shape[1] == model.spec.hidden_size:
                logits = model.logits(states, states.new_empty(1, model.spec.vocab_size))[0].cpu()
            if position + passes <= ends[row]:  # beyond its pages, a request gets no real drafts
                found.append((int(span.request_id), position, drafter._drafts[:passes, row].tolist(), logits))

    with mock.patch.object(drafter, "draft", draft):
        yield found


def texts_of(prompts, replies):
    return [
        prompt + [event.token for event in events] for prompt, events in zip(prompts, replies, strict=True)
    ]
