"""The HTTP routes."""

import asyncio
import reprlib
import time
from dataclasses import dataclass, field

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from rimuru.server.dispatch import Dispatcher
from rimuru.server.errors import Unavailable, UnknownModel, add_error_handlers
from rimuru.server.formats import ChatFormat, CompletionFormat, Format
from rimuru.server.metrics import Metrics
from rimuru.server.requests import ChatRequest, CompletionRequest, GenerationRequest, read_json
from rimuru.server.responses import GenerationResponse
from rimuru.text.prompts import Prompter
from rimuru.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class LoadedModel:
    prompter: Prompter
    vocabulary: Vocabulary
    dispatcher: Dispatcher
    metrics: Metrics
    since: int = field(default_factory=lambda: int(time.time()))


@dataclass
class Service:
    """The routes answer from the moment that the port is bound, long before there is a model."""

    model_name: str
    loaded: LoadedModel | None = None

    def ready(self) -> LoadedModel:
        if self.loaded is None:
            raise Unavailable("The model is still loading: try again when /health gives 200")
        self.loaded.dispatcher.check_open()
        return self.loaded


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    add_error_handlers(app)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(service, request, CompletionRequest, CompletionFormat)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(service, request, ChatRequest, ChatFormat)

    @app.get("/v1/models")
    async def models() -> Response:
        model = service.ready()
        card = {
            "id": service.model_name,
            "object": "model",
            "created": model.since,
            "owned_by": "rimuru",
            "max_model_len": model.prompter.token_limit,
        }
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/health")
    async def health() -> Response:
        service.ready()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.ready().metrics.render(), media_type="text/plain; version=0.0.4")

    return app


async def _generate(
    service: Service, request: Request, kind: type[GenerationRequest], format: type[Format]
) -> Response:
    arrived = time.monotonic()
    model = service.ready()
    body = kind.parse(await read_json(request))
    if body.model not in (None, service.model_name):
        raise UnknownModel(
            f"The model {reprlib.repr(body.model)} is not served here: ask for {service.model_name!r}",
            param="model",
            code="model_not_found",
        )
    params = body.params()
    model.prompter.check(params)
    prompts = await asyncio.to_thread(body.prompts, model.prompter)
    return GenerationResponse(
        model.dispatcher.generate(prompts, params, arrived),
        format(service.model_name, model.vocabulary, bool(body.stream_options.include_usage)),
        body.stream,
    )
