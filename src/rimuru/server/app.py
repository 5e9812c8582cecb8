"""The HTTP routes."""

import asyncio
import functools
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rimuru.server.admission import Admission, Ticket
from rimuru.server.dashboard.page import page
from rimuru.server.delivery import STREAM_HEADERS, Delivery
from rimuru.server.dispatch import Dispatcher
from rimuru.server.errors import ID_HEADER, Unavailable, add_error_handlers, openai_error
from rimuru.server.guards import KeyGuard, SiteGuard, private_salt
from rimuru.server.keys import Keyring
from rimuru.server.metrics import Metrics
from rimuru.server.openapi import describe
from rimuru.server.protocols.chat_request import ChatRequest, InvocationRequest
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.infill_request import InfillRequest
from rimuru.server.protocols.messages_request import MessagesRequest
from rimuru.server.protocols.request import GenerationRequest, Query, ServedModel
from rimuru.server.protocols.responses_request import ResponsesRequest
from rimuru.server.protocols.tokens import CountTokensRequest, DetokenizeRequest, TokenizeRequest
from rimuru.server.protocols.writer import to_json
from rimuru.server.settings import ServerSettings
from rimuru.server.sleep_routes import add_sleep_routes
from rimuru.server.traffic import RequestIds, Traffic, TrafficMeter, Visit
from rimuru.text.fields import Json
from rimuru.text.images.reading import Reader
from rimuru.text.prompts import PromptTooLong
from rimuru.text.tokenizer import Tokenizer
from rimuru.utils.progress import STARTING, Stage
from rimuru.utils.version import own_version

_GENERATING: dict[str, type[GenerationRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/v1/messages": MessagesRequest,
    "/v1/responses": ResponsesRequest,
    "/infill": InfillRequest,
    "/invocations": InvocationRequest,
}
_QUERIES: dict[str, type[Query]] = {
    "/v1/messages/count_tokens": CountTokensRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}


@dataclass(frozen=True)
class LoadedModel:
    model: ServedModel
    dispatcher: Dispatcher
    metrics: Metrics
    tokenizer: Tokenizer
    since: int = field(default_factory=lambda: int(time.time()))


@dataclass
class Service:
    """The routes answer from the moment that the port is bound, long before there is a model."""

    settings: ServerSettings
    folder: Path | None = None  # of the model's files, once the engine has found them
    loaded: LoadedModel | None = None
    traffic: Traffic = field(default_factory=Traffic)
    is_draining: bool = False
    stage: Stage = STARTING

    def __post_init__(self) -> None:
        self.admission = Admission(self.settings.max_queued_requests)
        self.keyring = Keyring(self.settings.api_keys, self.settings.api_key_file)

    def ready(self) -> LoadedModel:
        """For new requests."""
        if self.is_draining:
            raise Unavailable("The server is stopping, and takes no new requests")
        return self.running()

    def running(self) -> LoadedModel:
        """For monitors, which watch a draining server too."""
        if self.loaded is None:
            raise Unavailable(f"The model is still loading ({self.stage}): try again when /health gives 200")
        self.loaded.dispatcher.check_open()
        return self.loaded

    def note_stage(self, stage: Stage) -> None:
        self.stage = stage

    def problem(self) -> Unavailable | None:
        """Why /health gives 503, if it does."""
        try:
            self.ready().dispatcher.check_progress()
        except Unavailable as error:
            return error
        return None

    def loading(self) -> Json:
        """How far the start has come, as a field of a reply. Nothing once the model has loaded."""
        name, done, total = self.stage
        return {} if self.loaded else {"loading": {"stage": name, "done": done, "total": total}}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Rimuru", version=own_version(), openapi_url=None)
    add_error_handlers(app)
    _add_middleware(app, service)
    for path, generating in _GENERATING.items():
        _add_generating_route(app, service, path, generating)
    for path, query in _QUERIES.items():
        _add_query_route(app, service, path, query)
    add_sleep_routes(app, service.settings, lambda: service.running().dispatcher.sleep)

    @app.get("/v1/models")
    async def models() -> Response:
        loaded = service.ready()
        return JSONResponse({"object": "list", "data": [_card(service, name) for name in loaded.model.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        loaded = service.ready()
        loaded.model.check_name(name)
        return JSONResponse(_card(service, name))

    @app.get("/v1/responses/{name}")
    async def stored_response(request: Request, name: str) -> Response:
        body = service.ready().model.store.response(request.state.owner, name)
        return Response(body, media_type="application/json")

    @app.delete("/v1/responses/{name}")
    async def delete_response(request: Request, name: str) -> Response:
        await asyncio.to_thread(service.ready().model.store.delete, request.state.owner, name)
        return JSONResponse({"id": name, "object": "response", "deleted": True})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(await asyncio.to_thread(service.ready().tokenizer.describe))

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        if problem := service.problem():
            return JSONResponse(openai_error(problem) | service.loading(), 503)
        return Response()

    @app.get("/live")
    async def live() -> Response:
        """A server whose engine has failed or hung exits by itself, so one that answers needs no restart."""
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return JSONResponse({"server_load": service.traffic.open})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = service.running().metrics.render() + service.traffic.render()
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return page()

    @app.get("/dashboard.json")
    async def dashboard_data() -> Response:
        loaded = service.loaded
        figures = await loaded.metrics.feed.read(loaded.dispatcher.peek) if loaded else service.loading()
        problem = service.problem() or ("Asleep" if loaded and loaded.dispatcher.sleep.is_asleep else None)
        model = {
            "model": service.settings.model_name,
            "reads_images": loaded and loaded.model.prompter.reads_images,
        }
        return JSONResponse({**model, "problem": problem and str(problem), **figures})

    description = functools.cache(
        lambda: describe(app, {**_GENERATING, **_QUERIES}, service.settings.root_path)
    )

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return JSONResponse(await asyncio.to_thread(description))

    return app


def _add_middleware(app: FastAPI, service: Service) -> None:
    """Each wraps those before it: a refused key is logged, and a browser's preflight needs no key."""
    settings = service.settings
    app.add_middleware(KeyGuard, keyring=service.keyring)
    app.add_middleware(SiteGuard, hosts=settings.allowed_hosts, origins=settings.allowed_origins)
    paths = {*_GENERATING, *_QUERIES}
    app.add_middleware(RequestIds)
    app.add_middleware(TrafficMeter, traffic=service.traffic, paths=paths, logs=settings.enable_log_requests)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=[ID_HEADER],
        )
    app.add_middleware(_head_as_get)
    app.add_middleware(_under_root_path, root_path=settings.root_path)


def _under_root_path(app: ASGIApp, root_path: str) -> ASGIApp:
    """Uvicorn's own setting would add the prefix to every path, also where the proxy has kept it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = root_path  # in place, since the handler of unforeseen errors lies further out
        await app(scope, receive, send)

    return call


def _head_as_get(app: ASGIApp) -> ASGIApp:
    """Older FastAPI gives 405. The scope is copied: uvicorn leaves out the body if its own says HEAD."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "method": "GET"} if scope["method"] == "HEAD" else scope, receive, send)

    return call


def _add_generating_route(app: FastAPI, service: Service, path: str, kind: type[GenerationRequest]) -> None:
    @app.post(path)
    async def generate(request: Request) -> Response:
        visit: Visit = request.state.visit
        loaded, owner = service.ready(), request.state.owner

        def prepare(fields: Json, ticket: Ticket) -> Response:
            body, model = kind.parse(fields), _for_ticket(loaded.model, owner, ticket)
            model.check_name(body.model)
            ticket.check_room(1)
            try:
                writer = body.prepare(model, owner)
            except PromptTooLong as error:
                if events := body.overflow_events(model, error):
                    return Response(events, headers=STREAM_HEADERS)
                raise
            visit.generation = generation = writer.generation
            generation.params.cache_salt = private_salt(owner, generation.params.cache_salt)
            running = loaded.dispatcher.run_for(generation, visit.arrived, body.stream)
            return Delivery(ticket, running, writer, body.stream)

        return Ticket(service.admission, prepare, generates=True)


def _add_query_route(app: FastAPI, service: Service, path: str, kind: type[Query]) -> None:
    @app.post(path)
    async def query(request: Request) -> Response:
        served, owner = service.ready().model, request.state.owner

        def answer(fields: Json, ticket: Ticket) -> Response:
            body, model = kind.parse(fields), _for_ticket(served, owner, ticket)
            model.check_name(body.model)
            ticket.check_room(1)
            return Response(to_json(body.answer(model)), media_type="application/json")

        return Ticket(service.admission, answer)


def _for_ticket(model: ServedModel, owner: str, ticket: Ticket) -> ServedModel:
    return replace(model, check_room=ticket.check_room, reader=Reader(owner, ticket.check_images))


def _card(service: Service, name: str) -> Json:
    loaded = service.ready()
    return {
        "id": name,
        "object": "model",
        "created": loaded.since,
        "owned_by": "rimuru",
        "root": service.settings.model,
        "parent": None,
        "max_model_len": loaded.model.prompter.token_limit,
    }
