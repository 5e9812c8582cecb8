from contextlib import suppress

import pytest

from rimuru.errors import RequestError
from rimuru.server import body


class Clock:
    """Stands in for the module `time`. Parsing takes 3 s by it."""

    def __init__(self):
        self.computed = self.rested = 0

    def monotonic(self):
        return self.computed + self.rested

    def thread_time(self):
        return self.computed

    def sleep(self, seconds):
        self.rested += seconds

    def parse(self, data, parse=body.parse_json):
        self.computed += 3
        return parse(data)


@pytest.mark.parametrize("first", [b"{}", b"{"])
@pytest.mark.parametrize(("idle", "owed"), [(0, 3), (1, 2), (5, 0)])
def test_a_thread_rests_between_two_bodies_and_not_for_a_lone_one(monkeypatch, first, idle, owed):
    monkeypatch.setattr(body, "time", clock := Clock())
    monkeypatch.setattr(body, "parse_json", clock.parse)
    monkeypatch.setattr(body, "_pacing", body._ParserPacing())
    with suppress(RequestError):
        body.parse_body(bytearray(first))
    assert clock.rested == 0
    clock.computed += 10  # other work is no rest
    clock.rested += idle
    assert body.parse_body(bytearray(b'{"n": 1}')) == {"n": 1}
    assert clock.rested == idle + owed
