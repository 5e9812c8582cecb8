"""The page in headless Chromium, against real servers."""

import json
import os
import re
import shutil

import httpx
import pytest

from tests.support.checkpoints import save_tiny
from tests.support.engines import pool_memory
from tests.support.scripted import launched_scripted, save_tokenizer, say
from tests.support.serving import eventually, metric, serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

KEY = "open-sesame"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script><b>&amp;</b>"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the dashboard's tests need Chromium on the PATH: on Debian, `apt-get install chromium`")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """No script may fail or be blocked, and nothing may come from another server."""
    page, faults, origins = browser.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message))
    page.on("request", lambda request: origins.add(httpx.URL(request.url).netloc))
    yield page
    page.close()
    assert (faults, len(origins)) == ([], 1)


@pytest.fixture(scope="module")
def guarded(browser, tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("scripted"))
    with launched_scripted(folder, "--api-key", KEY, "--served-model-name", MARKUP) as server:
        yield server.wait_until_healthy().url


@pytest.fixture
def unlocked(page, guarded):
    page.goto(guarded)
    enter(page, "#key", KEY)
    expect(page.locator("#status")).to_have_text("Live")
    return page


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def chat(page, text):
    enter(page, "#message", text)
    expect(page.locator("#send")).to_be_visible()


def told(page):
    """The prompt that the model was last given."""
    chat(page, "tell;")
    return bytes(json.loads(page.locator(".assistant").last.text_content())["prompt"][1:]).decode()


def test_the_page_is_empty_until_it_gets_a_key(page, guarded):
    assert httpx.get(f"{guarded}/dashboard.json", trust_env=False).status_code == 401
    assert "onerror" not in page.goto(guarded).text()
    enter(page, "#key", "wrong")
    expect(page.locator("#key-note")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    enter(page, "#key", f" {KEY} ")
    expect(page.locator("main")).to_be_visible()
    page.reload()
    expect(page.locator("#status")).to_have_text("Live")
    assert page.url == f"{guarded}/"


def test_html_from_the_model_the_user_and_the_operator_shows_as_text(unlocked):
    question = MARKUP + say(MARKUP, "\né🦀")
    chat(unlocked, question)
    assert unlocked.locator(".assistant").text_content() == MARKUP + "\né🦀"
    assert unlocked.locator(".user").text_content() == question
    assert unlocked.locator("#model").text_content() == MARKUP
    assert unlocked.locator("#turns div *, #model *").count() == 0 and unlocked.title() == "Rimuru"


def test_the_chat_remembers_its_turns_but_not_those_that_failed(unlocked):
    for text in (say("Nile"), "refuse;", "fault;"):
        chat(unlocked, text)
    expect(unlocked.locator(".problem")).to_have_text(["the engine refuses", "the logits are not finite"])
    assert told(unlocked) == f"[user]{say('Nile')}\n[assistant]Nile\n[user]tell;\n[assistant]"
    unlocked.click("#clear")
    assert told(unlocked) == "[user]tell;\n[assistant]"


def test_stop_takes_a_queued_request_out_of_the_engine(unlocked, guarded):
    enter(unlocked, "#message", "queue;")
    expect(unlocked.locator("#requests .figure")).to_have_text("0 running · 1 queued")
    unlocked.click("#stop")
    eventually(lambda: metric(guarded, "vllm:num_requests_waiting", KEY) == 0)
    expect(unlocked.locator("#send")).to_be_visible()


def test_a_burst_pushes_experts_off_the_map_and_a_lost_server_is_shown(page, tmp_path):
    save_tiny("qwen3_moe", tmp_path)
    pool, experts = f"{pool_memory(tmp_path, 0, slots=20)}B", page.locator("#experts .figure")
    body = {"prompt": [[index] * 30 for index in range(64)], "max_tokens": 200, "ignore_eos": True}
    with serving(tmp_path, "--device", "cpu", "--pool-memory", pool) as url:
        page.goto(url)
        expect(experts).to_contain_text(re.compile(r" (19|2\d) of 24"))
        expect(page.locator("#latency .figure")).to_contain_text("no recent request")
        idle = page.locator("#experts canvas").screenshot()
        with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}, trust_env=False):
            expect(experts).to_contain_text(re.compile(r" (\d|1[0-2]) of 24"))
            expect(page.locator("#requests .figure")).to_contain_text(re.compile(r"^[1-9].* · [1-9]"))
            expect(page.locator("#throughput .figure b")).not_to_have_text("0")
            expect(page.locator("#latency .figure")).to_contain_text("mean of")
            for band in ("Experts", "Requests' KV", "In the pool"):
                expect(page.locator(f'polygon[data-name="{band}"]')).to_be_visible()
            assert page.locator("#experts canvas").screenshot() != idle
    expect(page.locator("#status")).to_have_text("The server does not answer")
