"""Walks the table of request fields over every route."""

import pytest

from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.infill_request import InfillRequest
from rimuru.server.protocols.messages_request import MessagesRequest
from rimuru.server.protocols.request_fields import LABELS, UNSUPPORTED_FIELDS, RouteFields
from rimuru.server.protocols.responses_request import ResponsesRequest
from rimuru.server.protocols.tokens import CountTokensRequest, DetokenizeRequest, TokenizeRequest
from tests.support.scripted import say, user

ASK = say("a")
ROUTES = {
    "/v1/completions": (CompletionRequest, {"prompt": ASK}),
    "/v1/chat/completions": (ChatRequest, {"messages": user(ASK)}),
    "/v1/messages": (MessagesRequest, {"messages": user(ASK)}),
    "/v1/responses": (ResponsesRequest, {"input": ASK}),
    "/infill": (InfillRequest, {"input_prefix": ASK, "input_suffix": ""}),
    "/invocations": (ChatRequest, {"messages": user(ASK)}),
    "/v1/messages/count_tokens": (CountTokensRequest, {"messages": user(ASK)}),
    "/tokenize": (TokenizeRequest, {"messages": user(ASK)}),
    "/detokenize": (DetokenizeRequest, {"tokens": [97]}),
}
each_route = pytest.mark.parametrize("path", ROUTES)


@each_route
def test_a_route_declares_only_names_that_the_others_know(path):
    kind, _ = ROUTES[path]
    assert set(kind.model_fields) <= {"model", *LABELS, *RouteFields.NEUTRAL}
    assert (kind.LABELS, kind.NEUTRAL) == (LABELS, RouteFields.NEUTRAL)
    assert not set(kind.model_fields) & set(UNSUPPORTED_FIELDS)


@each_route
def test_what_a_route_does_not_serve_is_refused_by_name_unless_it_asks_nothing(agent, path):
    kind, body = ROUTES[path]
    foreign = {name: values for name, values in RouteFields.NEUTRAL.items() if name not in kind.model_fields}
    for name in foreign:
        refused = agent.post(path, json=body | {name: "other"})
        assert (refused.status_code, f"{name} is not supported" in refused.text) == (400, True), name
    neutral = {name: values[0] if values else None for name, values in foreign.items()}
    served = agent.post(path, json=body | neutral)
    assert "no fill-in-the-middle tokens" in served.text if path == "/infill" else served.status_code == 200


def test_every_route_that_takes_a_body_is_walked(agent):
    paths = agent.get("/openapi.json").json()["paths"]
    assert {path for path, methods in paths.items() if "requestBody" in methods.get("post", ())} == set(
        ROUTES
    )
