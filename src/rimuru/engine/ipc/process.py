"""Starts the engine in its own process, and talks to it from an event loop."""

import asyncio
import multiprocessing
import pickle
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from rimuru.engine.ipc import worker
from rimuru.engine.ipc.pixels import SharedPixels
from rimuru.engine.ipc.wire import HEADER, Add, Command, Launch, Ready, Update, frame
from rimuru.errors import EngineError, RimuruError
from rimuru.utils.children import start_sheltered
from rimuru.utils.progress import Stage, announce

_EXIT_SECONDS = 5


class EngineProcess:
    """Await `tokenizer_folder`, then `ready`, then updates. Each raises the error that ended the engine."""

    def __init__(
        self, process: BaseProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._is_ready = False
        self._pixels = SharedPixels()

    async def tokenizer_folder(self) -> Path:
        return await self._receive()

    async def ready(self) -> Ready:
        ready = await self._receive()
        self._is_ready = True
        return ready

    async def update(self) -> Update:
        return await self._receive()

    def send(self, command: Command) -> None:
        """Never waits: what a busy engine has not yet taken stays in the writer's buffer."""
        if isinstance(command, Add) and command.images:
            command = command._replace(images=tuple(map(self._pixels.to_send, command.images)))
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def stop(self) -> None:
        """An engine that serves gets a moment to finish its step and close. One that loads would not look."""
        self._writer.transport.abort()
        try:
            if self._is_ready:
                await asyncio.to_thread(self._process.join, _EXIT_SECONDS)
        finally:
            self._process.kill()
            self._process.join()

    async def _receive(self) -> Any:
        while isinstance(report := await self._read(), Stage):
            announce(report)
        return report

    async def _read(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            report = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            await asyncio.to_thread(self._process.join, 1)
            raise EngineError(_describe_exit(self._process.exitcode)) from None
        if isinstance(report, RimuruError):
            raise report
        return report


@asynccontextmanager
async def engine_process(launch: Launch) -> AsyncIterator[EngineProcess]:
    """For the main thread only. No process is left when the block ends."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    process = multiprocessing.get_context("spawn").Process(target=worker.main, args=(theirs, launch))
    with theirs:
        start_sheltered(process)
    engine = EngineProcess(process, reader, writer)
    try:
        yield engine
    finally:
        await engine.stop()


def _describe_exit(code: int | None) -> str:
    if code == -signal.SIGKILL:
        return "The engine's process was killed (SIGKILL): check whether the host or container ran out of RAM"
    if code is not None and code < 0:
        return f"The engine's process was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"The engine's process ended unexpectedly (status {code}): see the server's log"
