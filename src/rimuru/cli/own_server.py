"""The server that `rimuru chat MODEL` starts, which ends when the chat does."""

import argparse
import functools
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from rimuru.cli import engine_flags, serve
from rimuru.engine.factory import open_engine
from rimuru.engine.ipc.wire import Launch
from rimuru.errors import RimuruError
from rimuru.server.settings import ServerSettings
from rimuru.utils.children import depend_on_parent, start_sheltered
from rimuru.utils.logs import log_to_stderr

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 15


@contextmanager
def own_server(args: argparse.Namespace, keys: tuple[str, ...]) -> Iterator[str]:
    """Yields its URL once the model has loaded."""
    source = functools.partial(engine_flags.open_source, args.model, args.revision)
    launch = Launch(source, open_engine, engine_flags.engine_config(args))
    settings = ServerSettings(
        model_names=(args.model,), model=args.model, api_keys=keys, enable_log_requests=False
    )
    with socket.create_server((serve.DEFAULT_HOST, 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{serve.DEFAULT_HOST}:{listener.getsockname()[1]}"
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(listener, launch, settings)
        )
        start_sheltered(process)
    try:
        with httpx.Client(trust_env=False, timeout=1) as client:
            while not _is_healthy(client, url):
                if not process.is_alive():
                    raise RimuruError("The server did not start: its log is above")
                time.sleep(_POLL_SECONDS)
        yield url
    finally:
        try:
            deadline = time.monotonic() + _EXIT_SECONDS
            while process.is_alive() and time.monotonic() < deadline:
                process.terminate()  # again and again, since it heeds none until it has imported all
                process.join(_POLL_SECONDS)
        finally:
            process.kill()
            process.join()


def _is_healthy(client: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return client.get(f"{url}/health").is_success
    return False


def _serve(listener: socket.socket, launch: Launch, settings: ServerSettings) -> None:
    os.setsid()  # Ctrl-C cuts a reply short, and must not reach the server
    depend_on_parent()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # which is for the replies alone
    log_to_stderr()
    serve.keep_torch_out()

    from rimuru.server.run import serve_on

    try:
        serve_on(listener, launch, settings)
    except RimuruError as error:
        sys.exit(f"rimuru: error: {error}")
