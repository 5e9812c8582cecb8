"""The whole server's CPU time and memory for each request, at ten times the queue, the prompt and the pool.

A tiny stand-in on the CPU keeps the model's own work small, so that any cost of the server's would show.
Its attention still grows with the square of a prompt.
"""

from typing import NamedTuple

import psutil

from rimuru.bench.launch import Server
from rimuru.bench.texts import PromptWriter
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.traces import Arrival
from rimuru.bench.traffic import PhaseTraffic, Target
from rimuru.bench.workloads import Phase
from rimuru.cli.serve import allow_many_connections, open_source
from rimuru.utils.units import MIB

MODEL = "standin:tiny"
_REQUESTS = 1000  # in each timing, so that a short queue is sent several times


class Load(NamedTuple):
    queue: int = 100
    prompt: int = 32
    pool_mib: int = 32


def measure(load):
    """Milliseconds of CPU for each request, and MiB of growth, touched pages of the pool included."""
    flags = "--device", "cpu", "--max-num-seqs", "32", "--pool-memory", f"{load.pool_mib}MiB"
    server = Server(MODEL, ["--no-speculation", *flags], timeout=600)
    try:
        server.wait_until_ready()
        processes = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
        target = Target(server.endpoint, MODEL, "/v1/completions", lambda text: len(text.split()))
        writer = PromptWriter(TokenRuns(open_source(MODEL, None).spec().vocab_size, fresh=True), None)

        def send(requests):
            outcomes = PhaseTraffic(
                target, writer, Phase("", [Arrival(0, load.prompt, 8)] * requests), 0
            ).run()
            assert not any(outcome.error for outcome in outcomes)
            seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
            return seconds, sum(process.memory_info().rss for process in processes)

        before = send(32)
        *_, after = (send(load.queue) for _ in range(_REQUESTS // load.queue))
    finally:
        server.stop()
    return 1000 * (after[0] - before[0]) / _REQUESTS, (after[1] - before[1]) / MIB


if __name__ == "__main__":
    allow_many_connections()
    usual = Load()
    for each in (usual, *(usual._replace(**{name: 10 * size}) for name, size in usual._asdict().items())):
        print("{}: {:.1f} ms of CPU a request, and memory grew by {:.0f} MiB".format(each, *measure(each)))
