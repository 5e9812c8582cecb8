"""`python -m tests.support.faulty` is `rimuru` with the real engine, whose CPU workers never wake.

It also draws a progress bar while it starts, which a tiny model loads too fast for.
"""

import sys

from tqdm import tqdm

from rimuru.engine import factory


def open_engine(*arguments):
    from rimuru.experts.lanes import cpu
    from rimuru.kernels.operands import CpuCosts

    tqdm().close()
    engine = factory.open_engine(*arguments)
    if (lane := engine._cpu_lane) is not None:
        cpu.TIMEOUT_SECONDS = 0.3
        lane.costs = [CpuCosts(0.1, 0.5, 0.05)]  # measured ones would never give it a tiny expert
        lane.workers.sleep()
        lane.workers.wake = lambda: None
    return engine


if __name__ == "__main__":
    from rimuru.cli import main, serve
    from tests.support import faulty  # under its own name, by which the engine's process finds the function

    serve.open_engine = faulty.open_engine
    sys.exit(main.main())
