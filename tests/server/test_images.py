"""Images through a real server and engine, from the official clients, the terminal and the dashboard."""

import base64
import io
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from rimuru.cli.main import main
from rimuru.utils.units import GIB, MIB
from tests.server.dashboard.test_page import browser, enter, expect, page  # noqa: F401
from tests.support.seeing import PLACEHOLDER, Seer, data_url, declaring, file_host, file_of, picture
from tests.support.serving import launched

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")

SHOT, SMALL = picture(301, 163), picture(40, 25, 1)
SHOT_TOKENS, SMALL_TOKENS = 38 * 20, 5 * 3
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return Seer("qwen3_5_moe", tmp_path_factory.mktemp("seer"), most_pixels=1 << 16)


@pytest.fixture(scope="module")
def server(seer):
    flags = ["--pool-memory", "64MiB", "--allowed-media-domains", "127.0.0.1", "--served-model-name", "m"]
    flags += ["--limit-mm-per-prompt.image", 6, "--override-generation-config.max_new_tokens", 4]
    with launched(seer.folder, *flags) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client


def shown(*urls, text="What is this?", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}], **fields}


def block(image):
    data = base64.b64encode(file_of(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_the_openai_client_gets_the_reply_of_transformers_and_its_next_turn_is_cached(server, seer):
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
    asked = shown(data_url(file_of(SMALL)), data_url(file_of(SHOT)), model="m", temperature=0)
    first = chat.create(**asked, logprobs=True, extra_body={"return_token_ids": True})
    prompt, (choice,) = first.prompt_token_ids, first.choices
    assert prompt.count(PLACEHOLDER) == SMALL_TOKENS + SHOT_TOKENS and first.usage.prompt_tokens == len(
        prompt
    )
    expected = seer.logprobs(prompt + choice.token_ids[:-1], [SMALL, SHOT])[len(prompt) - 1 :].amax(-1)
    found = torch.tensor([each.logprob for each in choice.logprobs.content])
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)

    asked["messages"] += [{"role": "assistant", "content": "A map."}, {"role": "user", "content": "Of what?"}]
    usage = chat.create(**asked).usage
    assert usage.prompt_tokens_details.cached_tokens > 0.9 * usage.prompt_tokens


def test_the_anthropic_client_sends_a_screenshot_as_a_result_and_counts_its_tokens(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block(SHOT)]}
    turns = [
        {"role": "user", "content": [block(SMALL)]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    counted = messages.count_tokens(model="m", messages=turns).input_tokens
    usage = messages.create(model="m", messages=turns, max_tokens=2).usage
    assert counted == usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    assert 0 < counted - SHOT_TOKENS - SMALL_TOKENS < 200

    turns += [{"role": "assistant", "content": "A map."}, {"role": "user", "content": "Of what?"}]
    usage = messages.create(model="m", messages=turns, max_tokens=2).usage
    assert usage.cache_read_input_tokens > 9 * (usage.input_tokens + usage.cache_creation_input_tokens)


def test_a_stored_response_keeps_its_image(server):
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses
    part = {"type": "input_image", "image_url": data_url(file_of(picture(301, 163, 5))), "detail": "auto"}
    first = responses.create(model="m", input=[{"role": "user", "content": [part]}])
    usage = responses.create(model="m", input="And?", previous_response_id=first.id).usage
    assert first.usage.input_tokens > SHOT_TOKENS and first.usage.input_tokens_details.cached_tokens == 0
    assert usage.input_tokens_details.cached_tokens > 0.9 * usage.input_tokens


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (file_of(SHOT)[:-9000], "truncated"),
        (b"%PDF-1.7 is no image", "in none of the formats"),
        (declaring(32_000, 32_000), "32000 x 32000 pixels, over the limit"),
    ],
    ids=["truncated", "no-image", "a-billion-pixels"],
)
def test_a_bad_file_gets_a_400_from_a_process_with_capped_memory(server, client, file, cause):
    refused = client.post(CHAT, json=shown(data_url(file_of(SMALL)), data_url(file), stream=True))
    assert refused.status_code == 400
    assert "Image 2 cannot be read" in refused.text and cause in refused.text
    workers = [each for each in server.children() if "image_worker" in " ".join(each.cmdline())]
    assert workers and all(0 < each.rlimit(resource.RLIMIT_AS)[0] < 2 * GIB for each in workers)
    assert all(each.memory_info().rss < 200 * MIB for each in workers)
    assert psutil.pid_exists(server.engine().pid)


def test_only_images_may_make_a_body_large(client):
    large = data_url(file_of(SMALL) + bytes(4 * MIB))
    assert client.post("/tokenize", json=shown(large, large, large)).json()["count"] > 3 * SMALL_TOKENS
    for text in ("word " * 2 * MIB, "data:image/png;base64," + "A" * 9 * MIB):
        assert client.post("/tokenize", json=shown(large, text=text)).status_code == 413
    source = {"type": "base64", "media_type": "image/png", "data": large.partition(",")[2]}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}] * 2}]
    assert client.post("/v1/messages/count_tokens", json={"messages": messages}).is_success


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (shown(*[data_url(file_of(SMALL))] * 7), "7 images, over the limit of 6"),
        (shown(*[data_url(file_of(SHOT))] * 6), "context_length_exceeded"),
        (
            {"messages": [{"role": "user", "content": [{"video_url": {"url": "data:,"}}]}]},
            "take the video out",
        ),
        ({"messages": [{"role": "user", "content": [{"input_audio": {"data": ""}}]}]}, "take the audio out"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(client, body, cause):
    refused = client.post(CHAT, json=body)
    assert refused.status_code == 400 and cause in refused.text


def test_slow_hosts_hold_up_no_text(client):
    with file_host({"/slow": file_of(SMALL)}) as host, ThreadPoolExecutor(6) as threads:
        host.may_answer.clear()
        slow = [threads.submit(client.post, CHAT, json=shown(f"{host.url}/slow")) for _ in range(6)]
        while len(host.asked) < 4:
            time.sleep(0.01)
        assert client.post(CHAT, json=shown()).is_success and not any(each.done() for each in slow)
        host.may_answer.set()
        assert all(each.result().json()["usage"]["prompt_tokens"] > SMALL_TOKENS for each in slow)


def test_the_terminal_attaches_a_file_to_the_next_message(server, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "my shot.png").write_bytes(file_of(picture(301, 163, 6)))
    for typed, status in ((f"/image '{path}'\nSay.\n", 0), (f"/image {tmp_path}/none.png\nSay.\n", 1)):
        logged = server.log.count(" prompt_tokens=78")
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", "--url", server.url]) == status
        httpx.get(f"{server.url}/health", trust_env=False)  # by when the request has been logged
        assert server.log.count(" prompt_tokens=78") == logged + (not status)
    assert "There is no file" in capsys.readouterr().err


def test_the_dashboard_sends_and_shows_what_is_attached(server, page):  # noqa: F811
    files = [
        {"name": f"{n}.png", "mimeType": "image/png", "buffer": file_of(picture(40, 25, n))} for n in range(3)
    ]
    page.goto(server.url)
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files(files)
    page.get_by_label("Remove 1.png").click()
    with page.expect_response(f"**{CHAT}") as response:
        enter(page, "#message", "Compare.")
    urls = [data_url(files[n]["buffer"]) for n in (0, 2)]
    assert response.value.ok and response.value.request.post_data_json == shown(
        *urls, text="Compare.", stream=True
    )
    expect(page.locator(".user img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)
