"""Coding agents, as their makers publish them, run a tool for a scripted model.

Skipped unless `AGENTS_BIN` names the folder that holds them. Their settings are those of docs/clients.md.
Each gets an empty home, no variable of ours but `PATH`, and its telemetry and update checks switched off.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.protocols import AGENT, KEYS
from tests.support.scripted import launched_scripted, say

pytestmark = pytest.mark.skipif("AGENTS_BIN" not in os.environ, reason="needs AGENTS_BIN")

CONTEXT = 1 << 19  # a token is a byte
ANSWER = "The tool has run."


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
    return say(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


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
    assert run(home, "opencode", "run", order, npm_config_offline="true", **off) == ANSWER
