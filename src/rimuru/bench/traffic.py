"""Sends requests at their times, whether or not earlier ones have been answered."""

import json
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from itertools import pairwise
from typing import Any

from tqdm import tqdm

from rimuru.bench.client import Endpoint, RefusalError
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.fixed_reply import wrong_token
from rimuru.bench.latency import Outcome
from rimuru.bench.reply import TimedReply
from rimuru.bench.texts import DrawnPrompt, PromptWriter
from rimuru.bench.traces import Arrival
from rimuru.bench.workloads import Phase

_MAX_OPEN = 4096  # a thread and a connection each
_LEAD_SECONDS = 0.25  # by which a request is written and connected before it is due


@dataclass(frozen=True)
class Target:
    """A server, and how it is asked."""

    endpoint: Endpoint
    model: str
    route: str
    count_tokens: Callable[[str], int]  # of a reply that comes without usage
    ignore_eos: bool = True

    def body(self, prompt: str, max_tokens: int) -> bytes:
        request: dict[str, Any] = {
            "model": self.model,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.route.endswith("/chat/completions"):
            request["messages"] = [{"role": "user", "content": prompt}]
        else:
            request["prompt"] = prompt
        if self.ignore_eos:
            request["ignore_eos"] = True
        return json.dumps(request).encode()


class PhaseTraffic:
    """One phase. A request that fails does so alone, but a wrong token or a lost server ends them all."""

    def __init__(self, target: Target, writer: PromptWriter, phase: Phase, origin: float) -> None:
        self._target = target
        self._writer = writer
        self._phase = phase
        self._origin = origin  # that the outcomes' times count from
        self._start = 0.0
        self._started = threading.Event()
        self._stopped = threading.Event()
        self._cut_at: float | None = None
        self._fatal: list[BaseException] = []
        self._sockets: set[socket.socket] = set()
        self._lock = threading.Lock()  # for the sockets and the bar

    def run(self) -> list[Outcome]:
        phase = self._phase
        with (
            tqdm(total=len(phase.arrivals), desc=phase.name, unit="req", leave=False, disable=None) as bar,
            ThreadPoolExecutor(1 if phase.in_turn else _MAX_OPEN) as pool,
        ):
            try:
                futures = self._submit_all(pool, bar)
                if (
                    phase.duration
                    and wait(futures, self._start + phase.duration - time.perf_counter()).not_done
                ):
                    self._cut_at = time.perf_counter()
                    self._stop()
                outcomes = [future.result() for future in futures]
            finally:
                self._stop()
        if self._fatal:
            raise self._fatal[0]
        return [outcome for outcome in outcomes if outcome]

    def _submit_all(self, pool: ThreadPoolExecutor, bar: tqdm) -> list[Future[Outcome | None]]:
        futures = []
        for arrival in self._phase.arrivals:
            if arrival.seconds > _LEAD_SECONDS:
                self._start_clock()
                if self._stopped_before(arrival.seconds - _LEAD_SECONDS):
                    break
            futures.append(pool.submit(self._attend, arrival, self._writer.write(arrival), bar))
        self._start_clock()
        return futures

    def _start_clock(self) -> None:
        if not self._started.is_set():
            self._start = time.perf_counter()
            self._started.set()

    def _stopped_before(self, seconds: float) -> bool:
        """Waits until that time of the phase."""
        self._started.wait()
        return self._stopped.wait(self._start + seconds - time.perf_counter())

    def _stop(self) -> None:
        self._stopped.set()
        self._started.set()
        with self._lock:
            for open_socket in self._sockets:
                with suppress(OSError):  # its reader has closed it
                    open_socket.shutdown(socket.SHUT_RDWR)

    def _attend(self, arrival: Arrival, prompt: DrawnPrompt, bar: tqdm) -> Outcome | None:
        """None if the phase was stopped."""
        if self._stopped.is_set():
            return None
        try:
            with self._target.endpoint.explaining_failures():
                connection = self._target.endpoint.connect()
            with closing(connection):
                return self._exchange(connection, arrival, prompt)
        except Exception as error:
            self._fatal.append(error)
            self._stop()
            return None
        finally:
            with self._lock:
                bar.update()

    def _exchange(self, connection: HTTPConnection, arrival: Arrival, prompt: DrawnPrompt) -> Outcome | None:
        reply, body, own = (
            TimedReply(),
            self._target.body(prompt.text, arrival.output_tokens),
            connection.sock,
        )
        with self._lock:
            self._sockets.add(own)
        try:
            if self._stopped_before(arrival.seconds):
                return None
            self._stream(connection, body, reply)
        except BenchError as error:
            if self._cut_at is not None:
                return self._cut_short(arrival, prompt, reply, self._cut_at)
            status = error.status if isinstance(error, RefusalError) else None
            message = self._target.endpoint.without_key(str(error))
            return self._outcome(arrival, reply, error=message, status=status)
        finally:
            with self._lock:
                self._sockets.remove(own)
        if prompt.expected is not None and reply.text.split() != prompt.expected:
            raise wrong_token(prompt.text.split(), reply.text.split(), prompt.expected)
        return self._served(arrival, reply)

    def _stream(self, connection: HTTPConnection, body: bytes, reply: TimedReply) -> None:
        endpoint = self._target.endpoint
        with endpoint.explaining_failures():
            reply.sent = time.perf_counter()
            endpoint.post(connection, self._target.route, body)
            with closing(endpoint.events(connection)) as events:
                for data in events:
                    reply.receive(data, time.perf_counter())
                    if reply.closed:
                        break
        if reply.ended is None:
            raise CaseError("The server answered without streaming a token: it must honour `stream`")
        if not (reply.closed or reply.finish_reason):
            raise CaseError("The server closed a stream before its end: see its log")

    def _served(self, arrival: Arrival, reply: TimedReply) -> Outcome:
        assert reply.ended is not None
        tokens = reply.output_tokens or self._target.count_tokens(reply.text)
        first = reply.times[0] if reply.times else reply.ended  # special tokens have no text
        return self._outcome(
            arrival,
            reply,
            output_tokens=tokens,
            counted_by_server=reply.output_tokens is not None,
            short=tokens < arrival.output_tokens if reply.output_tokens else reply.finish_reason == "stop",
            ttft=first - reply.sent,
            tpot=(reply.ended - first) / (tokens - 1) if tokens > 1 and reply.ended > first else None,
            e2el=reply.ended - reply.sent,
            gaps=[later - earlier for earlier, later in pairwise(reply.times)],
        )

    def _cut_short(
        self, arrival: Arrival, prompt: DrawnPrompt, reply: TimedReply, cut_at: float
    ) -> Outcome | None:
        """One that has had no token counts its wait as its TTFT, or the slowest would drop out."""
        if reply.sent >= cut_at:
            return None
        if (right := prompt.expected) is not None and (got := reply.text.split()) != right[: len(got)]:
            raise wrong_token(prompt.text.split(), got, right)
        reply.ended = reply.times[-1] if reply.times else cut_at
        return replace(self._served(arrival, reply), e2el=cut_at - reply.sent, short=False, cut=True)

    def _outcome(self, arrival: Arrival, reply: TimedReply, **results: Any) -> Outcome:
        return Outcome(
            sent=reply.sent - self._origin,
            late=0.0 if self._phase.in_turn else max(reply.sent - self._start - arrival.seconds, 0.0),
            prompt_tokens=reply.prompt_tokens or arrival.prompt_tokens,
            max_tokens=arrival.output_tokens,
            **results,
        )
