import asyncio
import threading
from unittest.mock import Mock

import pytest
from fastapi import Response

from rimuru.checkpoint.sampling_defaults import SamplingDefaults
from rimuru.server import admission
from rimuru.server.errors import QueueFull
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.request import ServedModel
from rimuru.text.prompts import Prompt


class Call:
    """A request to a ticket, without a server."""

    def __init__(self, room, size, prepare):
        self.messages = asyncio.Queue()
        self.messages.put_nowait({"type": "http.request", "body": b"{}".ljust(size)})
        ticket, scope = admission.Ticket(room, prepare), {"type": "http", "headers": []}
        self.task = asyncio.create_task(ticket(scope, self.messages.get, lambda _: asyncio.sleep(0)))


def test_large_bodies_go_one_by_one_within_the_budget_and_small_ones_pass_them(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 9 << 20)
    room, release, begun = admission.Admission(100), threading.Event(), []

    def slow(fields, ticket):
        begun.append(ticket)
        release.wait(20)
        return Response()

    async def run():
        first, second, third = (Call(room, 2 << 20, slow) for _ in range(3))
        with pytest.raises(QueueFull, match=r"9\.00 MiB"):
            await third.task
        await Call(room, 2, lambda *_: Response()).task
        second.messages.put_nowait({"type": "http.disconnect"})
        await second.task
        release.set()
        await asyncio.gather(first.task, Call(room, 2 << 20, lambda *_: Response()).task)

    asyncio.run(run())
    assert (len(begun), room.ram.held, room.places.held) == (1, 0, 0)


def test_a_list_is_tokenised_no_further_once_its_client_has_left():
    room, begun, left, prompter = admission.Admission(100), threading.Event(), threading.Event(), Mock()

    def tokenise(*_):
        begun.set()
        left.wait(20)
        return Prompt([1], None, False)

    def prepare(fields, ticket):
        model = ServedModel(
            ("m",), prompter, Mock(), SamplingDefaults({}, None), check_room=ticket.check_room
        )
        CompletionRequest.parse({"prompt": ["a"] * 50}).prepare(model, "")

    async def run():
        call = Call(room, 2 << 20, prepare)
        await asyncio.to_thread(begun.wait, 20)
        call.messages.put_nowait({"type": "http.disconnect"})
        await call.task
        left.set()
        await Call(room, 2 << 20, lambda *_: Response()).task  # on the same thread

    prompter.completion.side_effect = tokenise
    asyncio.run(run())
    assert prompter.completion.call_count == 1
