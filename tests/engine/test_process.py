import asyncio
import functools
import socket

import pytest

from rimuru import SamplingParams
from rimuru.config import EngineConfig
from rimuru.engine.ipc.process import engine_process
from rimuru.engine.ipc.wire import Abort, Add, Channel, Launch, Refused, ServerGone, frame
from rimuru.records import EngineStats
from tests.support.scripted import LIMITS, ScriptedEngine, ScriptedSource


@pytest.fixture
def ends():
    server, engine = socket.socketpair()
    with server, engine:
        yield server, Channel(engine)


def test_the_engine_takes_every_whole_command_at_once(ends):
    server, channel = ends
    assert channel.receive(wait=False) == []
    commands = [Abort(str(index)) for index in range(300)]
    data = b"".join(map(frame, commands))
    server.sendall(data[:-3])
    assert channel.receive(wait=True) == commands[:-1]
    server.sendall(data[-3:])
    assert channel.receive(wait=True) == commands[-1:]


def test_the_engine_goes_on_when_the_server_does_not_read(ends):
    server, channel = ends
    report = Refused("1", "x" * 4_000_000, None, None)
    channel.send(report)
    received = bytearray()
    while len(received) < len(frame(report)):
        received += server.recv(1 << 20)
        assert channel.receive(wait=False) == []
    assert received == frame(report)


def test_the_engine_learns_of_a_closed_socket_between_steps(ends):
    server, channel = ends
    server.close()
    channel.send([])
    with pytest.raises(ServerGone):
        channel.receive(wait=True)


def test_floods_in_both_directions_get_through_and_the_last_stats_are_idle(tmp_path):
    count, length = 100, 200
    launch = Launch(functools.partial(ScriptedSource, str(tmp_path)), ScriptedEngine, EngineConfig())

    async def flood():
        async with engine_process(launch) as engine:
            assert await engine.tokenizer_folder() == tmp_path
            assert (await engine.ready()).limits == LIMITS
            for index in range(count):
                engine.send(Add(str(index), [1] * 20_000, SamplingParams(max_tokens=length)))
            tokens, running = 0, []
            while tokens < count * length or running[-1]:
                update = await engine.update()
                if isinstance(update, EngineStats):
                    running.append(update.running)
                else:
                    tokens += len(update)
            return tokens, running

    tokens, running = asyncio.run(asyncio.wait_for(flood(), 60))
    assert tokens == count * length
    assert max(running) > 0 == running[-1]
