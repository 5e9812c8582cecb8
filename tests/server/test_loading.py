"""What a server says of itself before its model has loaded."""

import logging

from rimuru.utils import progress
from tests.support.scripted import client_of, launched_scripted, save_tokenizer
from tests.support.serving import eventually


def test_a_loading_server_is_live_and_tells_anyone_its_progress_but_not_its_model(tmp_path):
    (save_tokenizer(tmp_path) / "loading").touch()
    with launched_scripted(tmp_path, "--api-key", "secret") as server, client_of(server) as client:
        assert client.get("/live").status_code == 200
        eventually(lambda: client.get("/health").json()["loading"]["done"], timeout=60)
        health = client.get("/health")
        assert health.status_code == 503 and "scripted" not in health.text
        assert health.json()["loading"] == {"stage": "Loading experts", "done": 2, "total": 8}
        assert "Loading experts: 25%" in health.json()["error"]["message"]
        (tmp_path / "loading").unlink()
        server.wait_until_healthy()
        assert client.get("/live").status_code == 200 and "%|" not in server.log


def test_a_log_that_is_no_terminal_gets_lines_and_no_bar(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "rimuru"), progress.tracking("Loading experts", 4) as advance:
        advance(1)
        advance(3)
    lines = [message.partition(" after ")[0] for message in caplog.messages]
    assert lines == ["Loading experts: 25%", "Loading experts: 75%", "Loading experts: done"]
    assert "|" not in capsys.readouterr().err
