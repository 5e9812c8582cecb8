import os
import signal

import psutil
import pytest

from rimuru.errors import RequestError, RimuruError
from rimuru.text import templates, workers
from tests.support.scripted import user


@pytest.mark.parametrize("length", [1, 1 << 22], ids=["while reading", "while writing"])
def test_a_stopped_worker_costs_one_request_and_is_replaced(tokenizer, monkeypatch, length):
    tokenizer.render(user("hi"), [], {}, "ask")
    stopped = templates._workers._idle[-1]._process.pid
    os.kill(stopped, signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(RimuruError, match="send the request again") as caught:
        patch.setattr(workers, "MAX_WAIT_SECONDS", 0.2)
        tokenizer.render(user("a" * length), [], {}, "ask")
    assert not isinstance(caught.value, RequestError)
    assert not psutil.pid_exists(stopped)
    assert "hi" in tokenizer.render(user("hi"), [], {}, "ask")
