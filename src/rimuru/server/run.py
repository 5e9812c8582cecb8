"""The server's life: bind, load, serve, and stop on a signal or with the engine."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from rimuru.checkpoint.partial_downloads import discard_partial_downloads
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.engine.ipc.process import EngineProcess, engine_process
from rimuru.engine.ipc.wire import Launch
from rimuru.errors import RequestError, RimuruError, StartupError
from rimuru.server.app import LoadedModel, Service, create_app
from rimuru.server.body import MAX_BODY_WITH_IMAGES
from rimuru.server.dispatch import Dispatcher
from rimuru.server.errors import Unavailable
from rimuru.server.listener import IDLE_SECONDS, HttpConnection, listen, url_of
from rimuru.server.metrics import Metrics
from rimuru.server.protocols.request import ServedModel
from rimuru.server.settings import ServerSettings
from rimuru.server.watchdog import Watchdog
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer, read_template
from rimuru.utils.gc import calm_collector
from rimuru.utils.progress import stage_listeners

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 1  # after the engine has died, so that clients learn why instead of being refused
_LAST_WORDS_SECONDS = 1  # for clients to take the error that ends their requests
_POLL_SECONDS = 0.05


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are `_serve`'s, which must end the open requests before uvicorn waits for them."""
        yield

    def is_sending(self) -> bool:
        """A route is done once it has handed over its last bytes, which a slow client takes later."""
        return any(each.transport.get_write_buffer_size() for each in self.server_state.connections)

    def cut_connections(self) -> None:
        """Those left at the end do not read or do not send. uvicorn would log a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Signals:
    """A first SIGTERM asks to stop. Ctrl-C or a second signal asks to stop at once."""

    def __init__(self) -> None:
        self.stop, self.at_once = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._take, number)

    def _take(self, number: int) -> None:
        if number == signal.SIGINT or self.stop.is_set():
            self.at_once.set()
        self.stop.set()


def serve(launch: Launch, settings: ServerSettings, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM. Raises if the engine cannot start, dies or hangs."""
    with listen(host, port) as listener:
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not settings.allowed_hosts and (settings.api_keys or settings.api_key_file or not is_loopback):
            settings = replace(settings, allowed_hosts=("*",))
        elif ":" not in host:  # the operator has given this name too
            settings = replace(settings, allowed_hosts=(*settings.allowed_hosts, host.lower()))
        serve_on(listener, launch, settings)


def serve_on(listener: socket.socket, launch: Launch, settings: ServerSettings) -> None:
    asyncio.run(_serve(launch, Service(settings), listener))


def serve_within(
    launch: Launch, settings: ServerSettings, work: Callable[[Service], Awaitable[None]]
) -> None:
    """Opens no port: `work` gets the loaded service, for as long as it runs. Raises as `serve` does."""
    service = Service(settings)

    async def work_when_loaded() -> None:
        while service.loaded is None:
            await asyncio.sleep(_POLL_SECONDS)
        await work(service)

    async def load_and_work() -> None:
        async with engine_process(launch) as engine:
            await _first_of(_load_and_dispatch(engine, service, "with no port"), work_when_loaded())

    logger.info("Loading %s", settings.model_name)
    try:
        asyncio.run(load_and_work())
    finally:
        _tidy_downloads(service)


def _tidy_downloads(service: Service) -> None:
    if service.loaded is None and service.folder is not None:
        discard_partial_downloads(service.folder)


async def _serve(launch: Launch, service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        http=HttpConnection,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS + 5,
    )
    http, signals, url = _HttpServer(config), _Signals(), url_of(listener)
    logger.info("Loading %s to serve at %s", service.settings.model_name, url)

    async with engine_process(launch) as engine:
        answering = asyncio.create_task(http.serve([listener]))
        working = asyncio.create_task(_load_and_dispatch(engine, service, f"at {url}"))
        following = [service.keyring.follow_file()] if service.settings.api_key_file else []
        stopping = asyncio.create_task(
            _first_of(_drain_when_asked(service, http, signals), signals.at_once.wait(), *following)
        )
        await asyncio.wait((answering, working, stopping), return_when=asyncio.FIRST_COMPLETED)
        failure = working.exception() if working.done() else None
        working.cancel()
        stopping.cancel()
        if service.loaded is not None:
            service.loaded.dispatcher.close(Unavailable("The server is stopping"))
            if failure is not None:
                await _first_of(signals.stop.wait(), asyncio.sleep(_LINGER_SECONDS))
        http.should_exit = True
        await asyncio.wait([answering], timeout=_LAST_WORDS_SECONDS)
        http.cut_connections()
        await answering
    _tidy_downloads(service)
    if failure is not None:
        raise failure
    logger.info("Stopped")


async def _first_of(*waits: Awaitable[object]) -> None:
    """Cancels the others, and raises the first one's error."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def _drain_when_asked(service: Service, http: _HttpServer, signals: _Signals) -> None:
    await signals.stop.wait()
    service.is_draining = True
    if signals.at_once.is_set():
        return
    traffic, seconds = service.traffic, service.settings.shutdown_timeout
    if traffic.open:
        logger.info("Draining for up to %g s; a second signal stops at once. Open: %d", seconds, traffic.open)
    try:
        async with asyncio.timeout(seconds):
            while traffic.open or http.is_sending():
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        logger.warning("Ending the requests that outlasted --shutdown-timeout. Open: %d", traffic.open)


async def _load_and_dispatch(engine: EngineProcess, service: Service, where: str) -> None:
    """Raises the error that ends the engine."""
    settings = service.settings
    stage_listeners.append(service.note_stage)
    service.folder = folder = await engine.tokenizer_folder()
    defaults = read_sampling_defaults(folder, settings.generation_config, settings.override_generation_config)
    tokenizer = await asyncio.to_thread(_open_tokenizer, folder, settings)
    limits, stats = await engine.ready()
    metrics = Metrics(settings.model_name, stats)
    watchdog = Watchdog(settings.health_timeout)
    dispatcher = Dispatcher(engine, metrics, watchdog)
    variables = settings.default_chat_template_kwargs
    prompter = await asyncio.to_thread(Prompter, tokenizer, limits, variables, settings.images)
    if prompter.reads_images:
        service.admission.most_body_bytes = MAX_BODY_WITH_IMAGES
    model = ServedModel(settings.model_names, prompter, tokenizer.vocabulary, defaults)
    service.loaded = LoadedModel(model, dispatcher, metrics, tokenizer)
    calm_collector()  # or each full collection walks everything that was imported, and every stream waits
    logger.info("Ready: serving %s %s", settings.model_name, where)
    stage_listeners.append(lambda _: watchdog.note_progress(is_done=False))  # waking may read weights again
    idle = settings.sleep_idle_seconds
    dozing = [] if idle is None else [dispatcher.sleep.sleep_when_idle(idle)]
    try:
        await _first_of(dispatcher.run(), watchdog.run(), *dozing)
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
