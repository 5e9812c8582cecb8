"""Sends a batch's lines through the server's routes, and writes each result as it ends."""

import asyncio
import logging
from collections import deque
from operator import attrgetter

import httpx

from rimuru.engine.ipc.wire import Launch
from rimuru.errors import StartupError
from rimuru.server.app import Service, create_app
from rimuru.server.batch.lines import BatchLine
from rimuru.server.batch.results import ResultFile
from rimuru.server.errors import openai_error
from rimuru.server.run import serve_within
from rimuru.server.settings import ServerSettings
from rimuru.text.fields import Json
from rimuru.utils.progress import tracking

logger = logging.getLogger(__name__)

_MAX_LOGGED_FAILURES = 100
_WINDOW_GROWTH = 0.25  # lines, for each one that ends


class BatchJob:
    def __init__(self, lines: list[BatchLine], results: ResultFile, max_inflight: int) -> None:
        self._lines, self._results, self._max_inflight = lines, results, max_inflight
        runnable = (line for line in lines if not line.problem and not results.has(line))
        self._waiting = deque(sorted(runnable, key=attrgetter("prompt")))
        self.failures = 0

    def run(self, launch: Launch, settings: ServerSettings) -> None:
        """Loads the model only if there is work for it."""
        if done := sum(map(self._results.has, self._lines)):
            logger.info("Skipping the %d of %d lines that are done", done, len(self._lines))
        for line in self._lines:
            if line.problem:
                self._fail(line, line.problem, "invalid_line")
        if self._waiting:
            serve_within(launch, settings, self._send_all)
        self._results.put_in_order()
        logger.info("Done: %d lines answered, %d failed", len(self._lines) - self.failures, self.failures)

    async def _send_all(self, service: Service) -> None:
        """Lines that find no room are sent again, and the window of open lines is halved for a while."""
        routes, waiting, total = httpx.ASGITransport(create_app(service)), self._waiting, len(self._waiting)
        sent: dict[asyncio.Task[httpx.Response], BatchLine] = {}
        ended: asyncio.Queue[asyncio.Task[httpx.Response]] = asyncio.Queue()
        window = float(self._max_inflight)
        alone = None  # sent with no other line open, and with none to follow before it ends
        try:
            with tracking("Answering the batch", total, "line") as advance:
                while waiting or sent:
                    while waiting and len(sent) < int(window):
                        task = asyncio.create_task(_post(routes, waiting[0]))
                        task.add_done_callback(ended.put_nowait)
                        sent[task] = waiting.popleft()
                        alone = task if window < 2 else None
                    task = await ended.get()
                    line, response = sent.pop(task), task.result()
                    if response.status_code == httpx.codes.TOO_MANY_REQUESTS and task is not alone:
                        waiting.appendleft(line)
                        window = max(len(sent) / 2, 1)
                        continue
                    if response.is_server_error:
                        service.running()  # raises if the engine has gone, which is not this line's failure
                    self._record(line, response)
                    window = min(window + _WINDOW_GROWTH, self._max_inflight)
                    advance(total - len(waiting) - len(sent))
        finally:
            for task in sent:
                task.cancel()

    def _record(self, line: BatchLine, response: httpx.Response) -> None:
        status, body = response.status_code, response.json()
        if response.is_success:
            self._results.add(line, status, body, None)
        else:
            error = body["error"]
            self._fail(line, error["message"], error.get("code") or error["type"], status, body)

    def _fail(
        self, line: BatchLine, message: str, code: str, status: int | None = None, body: Json | None = None
    ) -> None:
        self._results.add(line, status, body, {"code": code, "message": message, "line": line.number})
        self.failures += 1
        if self.failures <= _MAX_LOGGED_FAILURES:
            logger.warning("Line %d failed: %s", line.number, message)
        if self.failures == _MAX_LOGGED_FAILURES:
            logger.warning("Further failures are named in the output only")


def check_model_names(lines: list[BatchLine], settings: ServerSettings) -> None:
    """Before the model is loaded, only for every line to be refused."""
    asked = [line.model for line in lines if not line.problem]
    if {None, *settings.model_names}.isdisjoint(asked):
        raise StartupError(
            f"The lines ask for the model {str(asked[0])[:200]!r}, and this is {settings.model_name!r}: "
            "give their name to --served-model-name"
        )


async def _post(routes: httpx.ASGITransport, line: BatchLine) -> httpx.Response:
    request = httpx.Request("POST", f"http://localhost{line.url}", content=line.body)
    try:
        response = await routes.handle_async_request(request)
    except Exception as error:
        logger.exception("Line %d could not be served", line.number)
        return httpx.Response(500, json=openai_error(error))
    await response.aread()
    return response
