"""The main loop of the engine's process."""

import logging
import os
import socket
import threading
from functools import partial
from typing import NoReturn

from tqdm import tqdm

from rimuru.engine.interface import SteppingEngine
from rimuru.engine.ipc.wire import (
    Abort,
    Add,
    Channel,
    Command,
    Launch,
    Pause,
    Peek,
    Ready,
    ServerGone,
    Sleep,
    SleepOutcome,
    WakeUp,
)
from rimuru.errors import EngineError, RequestError, RimuruError, SleepError
from rimuru.records import Refused
from rimuru.utils.children import depend_on_parent, responses_to_failure
from rimuru.utils.gc import calm_collector
from rimuru.utils.logs import log_to_stderr
from rimuru.utils.progress import stage_listeners

logger = logging.getLogger(__name__)


def main(connection: socket.socket, launch: Launch) -> None:
    depend_on_parent()
    log_to_stderr()
    tqdm.set_lock(threading.RLock())  # its default is a named semaphore, which a kill would leak
    channel = Channel(connection)
    responses_to_failure.append(partial(_give_up, channel))
    stage_listeners.append(channel.send)
    try:
        source = launch.open_source()
        source.spec()  # an unusable model is reported as such, before its tokenizer is looked for
        channel.send(source.tokenizer_folder())
        engine = launch.open_engine(source, launch.config)
        calm_collector()
        channel.send(Ready(engine.limits, engine.stats()))
        _serve(engine, channel)
    except Exception as error:
        if not isinstance(error, RimuruError):
            logger.exception("The engine failed")
            error = EngineError(f"The engine failed with {type(error).__name__}: {error}")
        _give_up(channel, error)
    engine.close()


def _give_up(channel: Channel, error: RimuruError) -> NoReturn:
    """Cleans nothing up, which could wait for ever on a collective."""
    channel.send(error)
    channel.flush()
    os._exit(1)


def _serve(engine: SteppingEngine, channel: Channel) -> None:
    """Returns when the server closes its end."""

    def send_stats() -> None:
        channel.send(engine.stats())

    busy = True
    while True:
        try:
            commands = channel.receive(wait=not busy)
        except ServerGone:
            return
        for command in commands:
            _apply(command, engine, channel)
        if commands:
            send_stats()  # the step ahead may be long
        busy = engine.step(channel.send, send_stats)
        send_stats()


def _sleep_or_wake(command: Sleep | WakeUp, engine: SteppingEngine, channel: Channel) -> None:
    problem = None
    try:
        if isinstance(command, Sleep):
            engine.sleep(command.level, channel.send, owns_process=True)
        else:
            engine.wake_up()
    except SleepError as error:
        problem = str(error)
    channel.send(stats := engine.stats())
    channel.send(SleepOutcome(stats.is_asleep, problem))


def _apply(command: Command, engine: SteppingEngine, channel: Channel) -> None:
    match command:
        case Add():
            try:
                engine.add(*command)
            except RequestError as error:
                channel.send(Refused.of(command.request_id, error))
        case Abort():
            engine.abort(command.request_id)
        case Pause():
            engine.pause(*command)
        case Peek():
            engine.peek()
        case Sleep() | WakeUp():
            _sleep_or_wake(command, engine, channel)
