"""vLLM's routes for sleeping and waking."""

import logging
from collections.abc import Callable, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from rimuru.errors import RequestError
from rimuru.server.guards import require_admin
from rimuru.server.settings import ServerSettings
from rimuru.server.sleep import SleepControl

logger = logging.getLogger(__name__)

_SLEEP = {"level": ("1", "2"), "mode": ("wait", "abort", "keep")}  # the first of each is its default
_WAKE_UP = {"tags": ("weights", "kv_cache", "scheduling")}  # they share one pool, so any wakes all


def add_sleep_routes(app: FastAPI, settings: ServerSettings, control: Callable[[], SleepControl]) -> None:
    def allowed(request: Request, is_enabled: bool = settings.enable_sleep_mode) -> SleepControl:
        if not is_enabled:
            raise HTTPException(404, "This route needs a server that was started with --enable-sleep-mode")
        require_admin(request)
        return control()

    @app.post("/sleep", include_in_schema=settings.enable_sleep_mode)
    async def sleep(request: Request) -> Response:
        """Gives the GPU's memory back. The query may have `level` (1 or 2) and `mode` (wait, abort, keep)."""
        sleeper, given = allowed(request), _query(request, _SLEEP)
        _log_order(request, "sleep")
        await sleeper.sleep(int(given["level"]), given["mode"])
        return Response()

    @app.post("/wake_up", include_in_schema=settings.enable_sleep_mode)
    async def wake_up(request: Request) -> Response:
        sleeper = allowed(request)
        _query(request, _WAKE_UP)
        _log_order(request, "wake up")
        await sleeper.wake_up()
        return Response()

    may_sleep = settings.enable_sleep_mode or settings.sleep_idle_seconds is not None

    @app.get("/is_sleeping", include_in_schema=may_sleep)
    async def is_sleeping(request: Request) -> Response:
        return JSONResponse({"is_sleeping": allowed(request, may_sleep).is_asleep})


def _log_order(request: Request, order: str) -> None:
    if owner := request.state.owner:
        logger.info("The key %s asks the server to %s", owner, order)


def _query(request: Request, choices: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    if int(request.headers.get("content-length", 0)) > len("{}") or "transfer-encoding" in request.headers:
        raise RequestError(f"This route reads no body: give {' and '.join(choices)} in the URL's query")
    for name, value in request.query_params.multi_items():
        if name not in choices:
            raise RequestError(f"{name[:100]!r} is unknown here: give {' or '.join(choices)}")
        if value not in choices[name]:
            raise RequestError(f"{name} is {value[:100]!r}: use one of {', '.join(choices[name])}", name)
    return {name: request.query_params.get(name, values[0]) for name, values in choices.items()}
