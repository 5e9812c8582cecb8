"""Coding agents and agent libraries, as their makers publish them, run a tool for a scripted model.

Skipped unless `AGENTS_BIN` names the folder that holds npm's programs, and for pydantic-ai `AGENTS_PYTHON` an
interpreter that has it. Their settings are those of docs/clients.md.
Each gets an empty home, no variable of ours but `PATH`, and its telemetry and update checks switched off.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.protocols import AGENT, KEYS
from tests.support.scripted import launched_scripted, say

pytestmark = pytest.mark.skipif("AGENTS_BIN" not in os.environ, reason="needs AGENTS_BIN")

CONTEXT = 1 << 19  # a token is a byte
ANSWER = "The tool has run."
LOOPS = Path(__file__).parents[1] / "support" / "agents"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = AGENT.save(tmp_path_factory.mktemp("model"))
    with launched_scripted(folder, "--api-key", KEYS[0], "--max-model-len", CONTEXT) as server:
        yield server.wait_until_healthy().url
        assert "Traceback" not in server.log


@pytest.fixture
def home(tmp_path):
    """The order for the last reply is in a file, so only a tool's result can bring it to the model."""
    (tmp_path / "note.txt").write_text(say(ANSWER))
    return tmp_path


def calling(name, **arguments):
    """After reasoning and a text, which the second step must carry too."""
    call = json.dumps({"name": name, "arguments": arguments})
    return say(f"{AGENT.thought}Looking.\n<tool_call>{call}</tool_call>")


def run(home, program, *arguments, **variables):
    done = subprocess.run(
        [Path(os.environ["AGENTS_BIN"], program), *arguments],
        cwd=home,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_claude_code(url, home):
    answer = run(
        home,
        "claude",
        "--print",
        calling("Read", file_path=str(home / "note.txt")),
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_AUTH_TOKEN=KEYS[0],
        ANTHROPIC_MODEL="scripted",
        ANTHROPIC_DEFAULT_HAIKU_MODEL="scripted",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    assert answer == ANSWER


def test_codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
        model = "scripted"
        model_provider = "rimuru"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.rimuru]
        name = "Rimuru"
        base_url = "{url}/v1"
        env_key = "RIMURU_API_KEY"
        wire_api = "responses"
    """)
    order = calling("exec_command", cmd="cat note.txt")
    assert run(home, "codex", "exec", "--skip-git-repo-check", order, RIMURU_API_KEY=KEYS[0]) == ANSWER


def test_opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEYS[0]},
        "models": {"scripted": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    settings = {"model": "rimuru/scripted", "provider": {"rimuru": provider}, "share": "disabled"}
    (home / "opencode.json").write_text(json.dumps(settings))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    order = calling("read", filePath=str(home / "note.txt"))
    off = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    assert run(home, "opencode", "run", order, npm_config_offline="true", **off).endswith(ANSWER)


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read", {"path": "note.txt"}),
        ("shell", {"commands": ["cat note.txt"]}),
        ("apply_patch", {"type": "update_file", "path": "note.txt", "diff": "@@\n+a\n"}),
    ],
    ids=["function", "shell", "apply_patch"],
)
def test_vercel_ai_sdk(url, home, mode, name, arguments):
    steps = run(
        home,
        shutil.which("node"),
        LOOPS / "vercel_loop.cjs",
        mode,
        calling(name, **arguments),
        NODE_PATH=str(Path(os.environ["AGENTS_BIN"]).parent),
        OPENAI_BASE_URL=f"{url}/v1",
        OPENAI_API_KEY=KEYS[0],
    )
    assert json.loads(steps) == [["Looking.", [name]], [ANSWER, []]]


@pytest.mark.skipif("AGENTS_PYTHON" not in os.environ, reason="needs AGENTS_PYTHON")
def test_pydantic_ai(url, home):
    """Its tools are strict, so the prompt opens the reasoning, and the last reply must close it too."""
    (home / "note.txt").write_text(say(AGENT.thought, ANSWER))
    answers = run(
        home,
        os.path.abspath(os.environ["AGENTS_PYTHON"]),
        LOOPS / "pydantic_loop.py",
        calling("read", path="note.txt"),
        OPENAI_BASE_URL=f"{url}/v1",
        OPENAI_API_KEY=KEYS[0],
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_API_KEY=KEYS[0],
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        PYDANTIC_AI_NO_BANNER="1",
    )
    assert answers.splitlines() == [ANSWER] * 8
