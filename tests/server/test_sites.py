"""What another site's page can make a browser send, and what a proxy may forward."""

import json

import pytest

from tests.support.protocols import KEYS, ORIGIN
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say

BODY = json.dumps({"prompt": say("a")})


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    flags = ["--allowed-hosts", "LLM.example.com,*.lab.example", "--root-path", "/llm/", "--api-key", KEYS[0]]
    with launched_scripted(save_tokenizer(tmp_path_factory.mktemp("proxied")), *flags) as server:
        with client_of(server.wait_until_healthy()) as client:
            yield client
        assert "Traceback" not in server.log and "Warning" not in server.log


@pytest.mark.parametrize(
    "host", ["other.example", "other.example:8000", "localhost.other.example", "127.0.0.1.other.example", ""]
)
def test_a_foreign_host_is_refused_on_loopback_without_a_key(client, host):
    headers = {"host": host, "origin": f"http://{host}", "content-type": "application/json"}
    refusal = client.post("/v1/completions", content=BODY, headers=headers)
    assert refusal.status_code == 403 and "--allowed-hosts" in refusal.json()["error"]["message"]
    assert {client.get(path, headers=headers).status_code for path in ("/", "/metrics")} == {403}
    assert client.post("/v1/messages", headers=headers).json()["error"]["type"] == "permission_error"


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "ui.localhost:1", "192.168.0.9:8000", "[::1]", "[::1]:8000"]
)
def test_addresses_and_localhost_are_answered(client, host):
    assert client.get("/v1/models", headers={"host": host}).status_code == 200


def test_a_key_makes_any_host_safe(agent):
    assert agent.get("/v1/models", headers={"host": "other.example"}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("llm.example.com:443", 200), ("a.lab.example", 200), ("localhost", 200), ("example.com", 403)],
)
def test_the_operator_names_further_hosts(proxied, host, status):
    assert proxied.get("/health", headers={"host": host}).status_code == status


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
@pytest.mark.parametrize(
    "kind",
    [
        None,
        "text/plain",
        "application/x-www-form-urlencoded",
        "multipart/form-data",
        "text/plain; application/json",
    ],
)
def test_another_site_s_page_cannot_post_without_a_preflight(client, origin, kind):
    headers = {"origin": origin} | ({"content-type": kind} if kind else {})
    for path in ("/v1/completions", "/tokenize"):
        refusal = client.post(path, content=BODY, headers=headers)
        assert refusal.status_code == 403 and "--allowed-origins" in refusal.text


def test_curl_the_server_s_own_page_desktop_programs_and_listed_origins_may_post(server, client, agent):
    for caller, headers in (
        (client, {"content-type": "application/x-www-form-urlencoded"}),
        (client, {"origin": server.url}),
        (client, {"origin": "vscode-webview://1", "content-type": "Application/JSON; charset=utf-8"}),
        (agent, {"origin": ORIGIN, "content-type": "text/plain"}),
    ):
        assert caller.post("/v1/completions", content=BODY, headers=headers).status_code == 200


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_proxy_may_keep_or_strip_the_root_path(proxied, prefix):
    key = {"x-api-key": KEYS[0]}
    assert proxied.post(f"{prefix}/v1/completions", content=BODY, headers=key).status_code == 200
    assert proxied.get(f"{prefix}/openapi.json", headers=key).json()["servers"] == [{"url": "/llm"}]
    assert proxied.get(f"{prefix}/health").status_code == 200
    assert "<html" in proxied.get(prefix or "/", follow_redirects=True).text
    assert proxied.post(f"{prefix}/v1/messages").json()["error"]["type"] == "authentication_error"
