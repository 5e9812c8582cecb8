"""The page in headless Chromium, against real servers."""

import json
import os
import re
import shutil
import signal

import httpx
import pytest

from tests.support.checkpoints import save_tiny
from tests.support.engines import pool_memory
from tests.support.scripted import launched_scripted, save_tokenizer, say
from tests.support.serving import eventually, free_port, launched, metric, open_request, serving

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


@pytest.fixture
def folder(tmp_path):
    return save_tokenizer(tmp_path)


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def chat(page, text):
    enter(page, "#message", text)
    expect(page.locator("#stop")).to_be_hidden()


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
    assert unlocked.locator(".assistant").inner_text() == MARKUP + "\né🦀"
    assert unlocked.locator(".user").text_content() == question
    assert unlocked.locator("#model").text_content() == MARKUP
    assert unlocked.locator("#turns :not(div), #model *").count() == 0 and unlocked.title() == "Rimuru"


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
    expect(unlocked.locator(".problem")).to_have_text("Stopped.")
    assert told(unlocked) == "[user]tell;\n[assistant]"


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


def test_the_status_is_what_health_says(page, folder):
    with launched_scripted(folder, "--health-timeout", 1.5) as server:
        page.goto(server.wait_until_healthy().url)
        expect(page.locator("#status")).to_have_text("Live")
        server.engine().suspend()
        try:
            expect(page.locator("#status")).to_contain_text("has finished no step", timeout=12_000)
            expect(page.locator("main")).to_have_class("stale")
        finally:
            server.engine().resume()
        expect(page.locator("#status")).to_have_text("Live")
        enter(page, "#message", "hold;")
        expect(page.locator(".assistant")).to_have_text("a")
        server.process.send_signal(signal.SIGTERM)
        expect(page.locator("#status")).to_contain_text("The server is stopping")
        (folder / "release").touch()
        expect(page.locator(".assistant")).to_have_text("ab")


def test_the_page_follows_a_server_that_loads_and_restarts_without_a_key(page, folder):
    (folder / "loading").touch()
    port = free_port()
    with launched_scripted(folder, "--port", port, "--api-key", KEY) as server:
        eventually(lambda: httpx.get(f"{server.url}/health", trust_env=False, timeout=30).is_error)
        page.goto(server.url)
        enter(page, "#key", "wrong")
        expect(page.locator("#key-note")).to_have_text("The server refused that key.")
        enter(page, "#key", KEY)
        expect(page.locator("#unlock")).to_be_hidden()
        expect(page.locator("#loading")).to_have_text("Loading scripted Loading experts: 25%")
        assert page.locator("#loading progress").get_attribute("value") == "0.25"
        page.evaluate("sessionStorage.clear()")
        page.reload()
        expect(page.locator("#status")).to_have_text("Locked")
    (folder / "loading").unlink()
    with launched_scripted(folder, "--port", port) as server:
        server.wait_until_healthy()
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#message")).to_be_visible()


def test_a_double_click_on_send_gives_one_reply(unlocked):
    question = say("Nile").replace("say", "drip")
    unlocked.fill("#message", question)
    unlocked.dblclick("#send")
    expect(unlocked.locator("#stop")).to_be_hidden()
    assert told(unlocked) == f"[user]{question}\n[assistant]Nile\n[user]tell;\n[assistant]"


def test_pasted_lines_reach_the_model_as_they_are(unlocked):
    code = "def f():\n\tif x:\n        return 1"
    unlocked.focus("#message")
    unlocked.keyboard.insert_text(code)
    unlocked.keyboard.press("Shift+Enter")
    unlocked.keyboard.type("say 65;\n")
    expect(unlocked.locator("#stop")).to_be_hidden()
    assert told(unlocked).startswith(f"[user]{code}\nsay 65;\n[assistant]A\n")


def test_a_long_reply_is_not_laid_out_for_each_token_nor_drawn_twice(unlocked):
    lines, session = 100, unlocked.context.new_cdp_session(unlocked)
    session.send("Performance.enable")
    unlocked.evaluate("""() => {
        window.removed = 0;
        const count = (changes) => removed = Math.max(removed, ...changes.map((c) => c.removedNodes.length));
        new MutationObserver(count).observe(turns, { childList: true, subtree: true });
    }""")
    chat(unlocked, say("Thirty-five bytes make up one line\n" * lines))
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 35 * lines / 5 and unlocked.evaluate("removed") <= 1
    assert unlocked.locator(".assistant").inner_text().count("Thirty-five bytes make up one line") == lines


@pytest.mark.parametrize(("width", "height"), [(1366, 768), (375, 667)])
def test_the_chat_is_on_screen_and_can_be_enlarged(unlocked, width, height):
    unlocked.set_viewport_size({"width": width, "height": height})
    expect(unlocked.locator("#message")).to_be_in_viewport(ratio=1, timeout=5_000)
    chat(unlocked, say("```\n", "wide " * 60, "\n```\n", "tall\n" * 60))
    expect(unlocked.locator("#message")).to_be_in_viewport(ratio=1)
    assert unlocked.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, width]
    if width > 1150:
        expect(unlocked.locator("#lanes")).to_be_in_viewport(ratio=1)
    small = unlocked.locator("#turns").bounding_box()
    unlocked.click("#enlarge")
    large = unlocked.locator("#turns").bounding_box()
    assert small["height"] > 300 and large["width"] * large["height"] > 1.3 * small["width"] * small["height"]
    expect(unlocked.locator("#message")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("order", ["say", "drip"])
def test_markdown_is_rendered_alike_whole_and_in_pieces(unlocked, order):
    text = "# A\n3. **b** `<i>`\n   - 2*3*4\n   ```py\n   # *c*\n   ```\n4. [d](e)\n|f|\n|-|\n|*g*|"
    chat(unlocked, say(text).replace("say", order))
    assert unlocked.locator(".assistant").inner_html().replace(' class=""', "") == (
        '<h3>A</h3><ol><li value="3"><strong>b</strong> <code>&lt;i&gt;</code><ul><li>2*3*4</li></ul>'
        '<pre><code># *c*\n</code></pre></li><li value="4">[d](e)</li></ol>'
        "<table><tr><th>f</th></tr><tr><td><em>g</em></td></tr></table>"
    )


def test_focus_is_visible_and_stays_in_the_chat(unlocked):
    unlocked.fill("#message", "queue;")
    unlocked.keyboard.press("Tab")
    expect(unlocked.locator("#send")).to_have_css("outline-offset", "2px", timeout=5_000)
    unlocked.keyboard.press("Enter")
    expect(unlocked.locator("#message")).to_be_focused()
    unlocked.keyboard.press("Tab")
    unlocked.keyboard.press("Enter")
    expect(unlocked.locator("#stop")).to_be_hidden()
    expect(unlocked.locator("#message")).to_be_focused()


def test_a_lost_server_is_told_in_plain_words_and_the_message_can_be_sent_again(page, folder):
    port = free_port()
    with launched_scripted(folder, "--port", port) as server:
        page.goto(server.wait_until_healthy().url)
        enter(page, "#message", "hold;")
        expect(page.locator(".assistant")).to_have_text("a")
        server.process.kill()
        expect(page.locator(".problem")).to_have_text("The connection to the server was lost.")
    (folder / "release").touch()
    with launched_scripted(folder, "--port", port) as server:
        server.wait_until_healthy()
        page.click(".retry")
        expect(page.locator("#stop")).to_be_hidden()
        assert told(page) == "[user]hold;\n[assistant]ab\n[user]tell;\n[assistant]"
        expect(page.locator(".problem")).to_have_count(0)


def test_a_prompt_counts_as_running_during_its_first_step(page, tmp_path):
    save_tiny("qwen3_moe", tmp_path)
    with launched(tmp_path, "--device", "cpu", module="tests.support.held_steps") as server:
        page.goto(server.wait_until_healthy().url)
        (tmp_path / "hold").touch()
        try:
            with open_request(server, "/v1/completions", {"prompt": [5, 6, 7]}):
                expect(page.locator("#requests .figure")).to_have_text("1 running · 0 queued", timeout=10_000)
                assert metric(server.url, "vllm:num_requests_running") == 1
        finally:
            (tmp_path / "hold").unlink()
