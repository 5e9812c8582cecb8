"""The server's life: bind, load, serve, and stop on a signal or with the engine."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import uvicorn

from rimuru.engine.process import EngineProcess, engine_process
from rimuru.engine.wire import Launch
from rimuru.errors import RequestError, RimuruError, StartupError
from rimuru.server.app import LoadedModel, Service, create_app
from rimuru.server.dispatch import Dispatcher
from rimuru.server.errors import Unavailable
from rimuru.server.listener import listen, url_of
from rimuru.server.metrics import Metrics
from rimuru.server.protocols.request import ServedModel
from rimuru.server.sampling_defaults import read_sampling_defaults
from rimuru.server.settings import ServerSettings
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer, read_template

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 1  # after the engine has died, so that clients learn why instead of being refused


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are `_serve`'s, which must end the open requests before uvicorn waits for them."""
        yield


def serve(launch: Launch, settings: ServerSettings, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM. Raises if the engine cannot start, or dies."""
    with listen(host, port) as listener:
        asyncio.run(_serve(launch, Service(settings), listener))


async def _serve(launch: Launch, service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than clients keep idle connections, so that they close first
        timeout_graceful_shutdown=2,
    )
    http = _HttpServer(config)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    url = url_of(listener)
    logger.info("Loading %s to serve at %s", service.settings.model_name, url)

    async with engine_process(launch) as engine:
        answering = asyncio.create_task(http.serve([listener]))
        working = asyncio.create_task(_load_and_dispatch(engine, service, url))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait((answering, working, stopping), return_when=asyncio.FIRST_COMPLETED)
        failure = working.exception() if working.done() else None
        working.cancel()
        if service.loaded is not None:
            service.loaded.dispatcher.close(Unavailable("The server is stopping"))
            if failure is not None:
                await asyncio.wait([stopping], timeout=_LINGER_SECONDS)
        http.should_exit = True
        await answering
    # A service manager signals both processes at once, and the engine's end is then no failure.
    if failure is not None and not stop.is_set():
        raise failure
    logger.info("Stopped")


async def _load_and_dispatch(engine: EngineProcess, service: Service, url: str) -> NoReturn:
    settings = service.settings
    folder = await engine.tokenizer_folder()
    defaults = read_sampling_defaults(folder, settings)
    tokenizer = await asyncio.to_thread(_open_tokenizer, folder, settings)
    limits, stats = await engine.ready()
    metrics = Metrics(settings.model_name, stats)
    dispatcher = Dispatcher(engine, metrics, settings.max_queued_requests)
    prompter = Prompter(tokenizer, limits, settings.default_chat_template_kwargs)
    model = ServedModel(settings.model_names, prompter, tokenizer.vocabulary, defaults)
    service.loaded = LoadedModel(model, dispatcher, metrics)
    gc.freeze()  # or each full collection walks everything that was imported, and every stream waits
    logger.info("Ready: serving %s at %s", settings.model_name, url)
    try:
        await dispatcher.run()
    except RimuruError as error:
        dispatcher.close(error)
        raise


def _open_tokenizer(folder: Path, settings: ServerSettings) -> Tokenizer:
    given = settings.chat_template
    tokenizer = Tokenizer(folder, None if given is None else read_template(given))
    try:
        tokenizer.check_variables(settings.default_chat_template_kwargs)
    except RequestError as error:
        raise StartupError(f"--default-chat-template-kwargs is refused: {error}") from None
    return tokenizer
