"""Starts the server and the checkers, keeps the load on, and says what held."""

import asyncio
import contextlib
import io
import itertools
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from tokenizers import Tokenizer

from benchmarks.soak import reference
from benchmarks.soak.clients import KEYS, Client, Failure, Visit, Visits, body
from benchmarks.soak.model import save_model
from benchmarks.soak.server import DRAFT_COUNTS, PLANTED, TALLY
from benchmarks.soak.watch import Watch
from rimuru.config import DTYPE_BYTES
from rimuru.text.vocabulary import Vocabulary
from rimuru.utils.units import GIB, MIB
from tests.support.disk import a_third
from tests.support.engines import pool_memory
from tests.support.serving import launched

_POOL_TOKENS = 2000
_STEADY_CLIENTS = 2
_OPENING_TOKENS = 1000  # for which some experts yield, but not the stream lane's buffers
_MOST_UNCHECKED = 64  # requests, open or awaiting their check: the load waits for the checkers
_AMPLE_REQUESTS = 200  # for everything that is counted to happen
_WARM_UP = 1 / 3  # of the run
_WARM_UP_BURSTS = 1  # at least, since the heap reaches its size only once requests are batched
_PATIENCE_SECONDS = 600  # of a client, which may have a whole burst before it
_SETTLING_SECONDS = 30
_SAMPLE_SECONDS = 0.1
_ON_DISK = "/var/tmp"  # /tmp may lie in RAM
_LOG_LINES = 40


@dataclass(frozen=True)
class Settings:
    """The load lasts at least until both `seconds` and `requests` are reached."""

    seconds: float = 0
    requests: int = 0
    bursts: tuple[int, int] = (20, 40)  # the fewest and the most requests in one
    device: str = "cpu"
    dtype: str = "bfloat16"
    cpu_threads: int = 0
    checkers: int = 1
    seed: int = 0
    fault: str | None = None


def soak(settings):
    """Returns a report, whose "failure" is None if everything held."""
    with contextlib.ExitStack() as stack:
        checkers = _checkers(settings.checkers)
        stack.callback(checkers.shutdown, cancel_futures=True)
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=_ON_DISK))
        save_model(folder)
        Path(folder, "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        np.zeros(len(DRAFT_COUNTS), np.int64).tofile(tally := f"{folder}/drafts")
        prepared = [checkers.submit(reference.prepare) for _ in range(settings.checkers)]
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # the server's whole log
        environment = os.environ | {PLANTED: settings.fault or "", TALLY: tally, "OMP_NUM_THREADS": "1"}
        server = stack.enter_context(
            launched(folder, *_flags(folder, settings), module="benchmarks.soak.server", env=environment)
        )
        server.wait_until_healthy()
        for each in prepared:
            each.result()
        return asyncio.run(Load(settings, server, Watch(server, tally), checkers, _token_ids(folder)).run())


def _checkers(count):
    if count == 1:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _flags(folder, settings):
    widening = DTYPE_BYTES[settings.dtype] // DTYPE_BYTES["bfloat16"]
    pool = pool_memory(folder, _POOL_TOKENS, states=6, dtype=settings.dtype)
    return (
        *("--device", settings.device, "--dtype", settings.dtype, "--cpu-threads", settings.cpu_threads),
        *("--pool-memory", f"{pool}B", "--expert-host-memory", f"{2 * widening * a_third(folder)}B"),
        *("--kv-offloading-size", 4 * MIB / GIB, "--max-num-seqs", 32),
        *("--max-num-batched-tokens", 640, "--api-key-file", f"{folder}/keys"),
        *("--spec-method", "mtp"),  # or the head would yield to so tight a pool. Audits add the lookup
    )


def _token_ids(folder):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    vocabulary = Vocabulary(tokenizer)
    return {vocabulary.label(token): token for token in range(tokenizer.get_vocab_size())}


class Load:
    def __init__(self, settings, server, watch, checkers, token_ids):
        self._settings, self._server, self._checkers = settings, server, checkers
        limits, headers = httpx.Limits(max_connections=None), {"x-api-key": KEYS["ann"]}
        self._http = httpx.AsyncClient(
            base_url=server.url, trust_env=False, timeout=_PATIENCE_SECONDS, limits=limits, headers=headers
        )
        self._client, self._visits = Client(self._http, token_ids), Visits(settings.seed)
        self._watch, self._tolerance = watch, reference.TOLERANCES[settings.dtype]
        self._unchecked = asyncio.Semaphore(_MOST_UNCHECKED)
        self._tasks = asyncio.TaskGroup()  # the first failure in any of them ends the run
        self._counts = Counter(requests=0, bursts=0, disconnected=0, answers=0, tokens=0)
        self._warm_up_counts = None  # once it is over
        self._worst = reference.Errors(0.0, 0.0)
        self._started = time.monotonic()

    async def run(self):
        failure = None
        async with self._http:
            await self._sample()
            try:
                async with self._tasks:
                    watching = self._tasks.create_task(self._keep_watch())
                    opening = Visit(body(self._visits.text(_OPENING_TOKENS, _OPENING_TOKENS), 8))
                    for _ in range(2):  # so that even a short run has a prefix hit
                        await self._visit(opening)
                    await self._account_for_pages()
                    clients = [self._steady() for _ in range(_STEADY_CLIENTS)] + [self._bursts()]
                    await asyncio.wait([self._tasks.create_task(client) for client in clients])
                    await self._account_for_pages()
                    watching.cancel()
                if missing := self._missing():
                    raise Failure(f"The run proves too little, since it had no {', '.join(missing)}")
            except* Failure as errors:
                failure = str(errors.exceptions[0])
            except* Exception as errors:  # a dead or silent server, or a reply of another shape
                failure = failure or repr(errors.exceptions[0])
        return {
            "failure": failure,
            "settings": asdict(self._settings),
            "seconds": round(time.monotonic() - self._started, 1),
            "load": dict(self._counts),
            "warm_up": self._warm_up_counts or dict(self._counts),
            "logprobs": {
                f"{kind}_{span}_error": float(f"{error:.2g}")
                for kind, errors in (("worst", self._worst), ("allowed", self._tolerance))
                for span, error in errors._asdict().items()
            },
            "events": self._watch.events(),
            "pool_bytes": self._watch.pool(),
            "memory_mib": self._watch.memory(),
            "log": self._last_words() if failure else [],
        }

    def _last_words(self):
        """Without the line for each request, since a burst's would bury the cause."""
        return [line for line in self._server.log.splitlines() if " INFO POST " not in line][-_LOG_LINES:]

    def _has_done(self, share):
        settings, elapsed = self._settings, time.monotonic() - self._started
        return elapsed >= share * settings.seconds and self._counts["requests"] >= share * settings.requests

    def _missing(self):
        return missing_events(self._watch.events() | self._counts, self._settings)

    def _is_over(self):
        """What happens depends on timing, so a short run goes on until everything has."""
        if not self._has_done(1) or self._counts["bursts"] <= _WARM_UP_BURSTS:
            return False
        return not self._missing() or self._counts["requests"] >= _AMPLE_REQUESTS

    async def _steady(self):
        while not self._is_over():
            await self._visit(self._visits.next())
            await asyncio.sleep(self._visits.random.uniform(0, 0.2))

    async def _bursts(self):
        draw = self._visits.random
        growing = itertools.cycle((True, False, False))
        while not self._is_over():
            visit = partial(self._visits.next, next(growing))
            burst = [self._visit(visit()) for _ in range(draw.randint(*self._settings.bursts))]
            await asyncio.wait([self._tasks.create_task(each) for each in burst])
            self._counts.update(bursts=1)
            await asyncio.sleep(draw.uniform(0, 1))

    async def _visit(self, visit):
        await self._unchecked.acquire()
        answers = await self._client.pay(visit)
        self._counts.update(requests=1, disconnected=not answers)
        self._tasks.create_task(self._check(answers))

    async def _check(self, answers):
        for answer in answers:
            self._visits.remember(answer)
            judging = self._checkers.submit(reference.judge, answer, self._tolerance)
            errors, fault = await asyncio.wrap_future(judging)
            self._counts.update(answers=1, tokens=len(answer.tokens))
            self._worst = self._worst.joined(errors)
            if fault:
                raise Failure(f"{fault} of {len(answer.tokens)} after a prompt of {len(answer.prompt)}")
        self._unchecked.release()

    async def _sample(self):
        self._watch.read_metrics((await self._http.get("/metrics")).raise_for_status().text)
        warming_up = self._warm_up_counts is None
        self._watch.read_memory(warming_up)
        if warming_up and self._has_done(_WARM_UP) and self._counts["bursts"] >= _WARM_UP_BURSTS:
            self._warm_up_counts = dict(self._counts)

    async def _keep_watch(self):
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            await self._sample()

    async def _account_for_pages(self):
        """The engine audits itself whenever it idles. Besides, one request must be able to fill the pool."""
        await self._until_idle()
        longest = (await self._http.get("/v1/models")).json()["data"][0]["max_model_len"]
        await self._visit(Visit(body(self._visits.text(longest - 2, longest - 2), 2)))
        await self._until_idle()

    async def _until_idle(self):
        deadline = time.monotonic() + _SETTLING_SECONDS
        await self._sample()
        while not self._watch.is_idle():
            if time.monotonic() > deadline:
                raise Failure(f"Every client has gone, and the pool is still held as {self._watch.pool()}")
            await asyncio.sleep(_SAMPLE_SECONDS)


def missing_events(counts, settings):
    """Those that should have happened. The system counts no device's bytes where a folder lies in RAM."""
    excused = {"device_bytes"} | (set() if settings.cpu_threads else {"cpu_experts"})
    return sorted(name for name in counts.keys() - excused if not counts[name])
