"""Whether this checkout is slower than another, by alternating pairs of the benchmark's cases on one host.

    python -m benchmarks.pairs ../earlier standin:qwen3-30b-a3b:12 --pool-memory 7GiB

Both servers stay up, so give each a fixed pool. Flags that it does not know go to both. The other checkout
needs its own C++ library: `python setup.py build_ext --inplace`.
The exit status is 1 if a case is slower, or fails.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from rimuru.bench.cases import Case, Load, parse_cases
from rimuru.bench.errors import CaseError
from rimuru.bench.launch import Server
from rimuru.bench.load_cases import LoadRunner
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.workloads import LoadOptions
from rimuru.checkpoint.standin.source import StandIn
from rimuru.cli.serve import allow_many_connections
from rimuru.utils.children import environment

MARGIN = 0.03  # or the baseline's own spread, if that is wider


def serve(checkout: Path, model: str, flags: list[str]) -> Server:
    paths = filter(None, [str(checkout.resolve() / "src"), os.environ.get("PYTHONPATH")])
    with environment({"PYTHONPATH": os.pathsep.join(paths)}):
        return Server(model, flags, timeout=300)


class Side:
    """One of the two servers, as its client sees it."""

    def __init__(self, server: Server, model: str, decode_steps: int | None) -> None:
        self._endpoint, self._model = server.endpoint, model
        runs = TokenRuns(StandIn(model).spec().vocab_size, fresh=True)
        self._timed = Load(server.endpoint, model, runs, True, decode_steps)
        self._loads = LoadRunner(LoadOptions(), model, None, runs, fresh=True)

    def warm_up(self) -> None:
        self._timed.warm_up()
        self._loads.warm_up(self._endpoint, self._model)

    def speed(self, case: Case | str) -> float:
        if isinstance(case, str):
            (load,) = self._loads.workloads.cases(case)
            return self._loads.run(load).main.output_throughput
        figure = self._timed.run(case).figure
        return 1 / figure if case.kind in ("pause", "prefix") else figure


def is_no_slower(baseline: Side, own: Side, case: Case | str, pairs: int) -> bool:
    before, after = speeds = [], []
    turns = list(zip((baseline, own), speeds, strict=True))
    for pair in range(pairs):
        for side, seen in reversed(turns) if pair % 2 else turns:
            try:
                seen.append(side.speed(case))
            except CaseError as error:
                print(f"{case!s:14} FAILED on {'the baseline' if side is baseline else 'this one'}: {error}")
                return False
    ratio = median(new / old for old, new in zip(before, after, strict=True))
    spread = (max(before) - min(before)) / median(before)
    holds = ratio >= 1 - max(MARGIN, spread)
    print(
        f"{case!s:14} {median(before):10,.1f} {median(after):10,.1f}  ratio {ratio:.3f}  "
        f"baseline's spread {spread:.1%}{'' if holds else '  SLOWER'}",
        flush=True,
    )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("model", help="a stand-in")
    parser.add_argument("--cases", default="decode-1,decode-16,prefill-8192", help="any that needs no file")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--decode-steps", type=int)
    args, flags = parser.parse_known_args()
    if not (args.baseline / "src" / "rimuru").is_dir():
        parser.error(f"{args.baseline} is no checkout of Rimuru: make one with `git worktree add`")
    cases = parse_cases(args.cases)
    if any(isinstance(case, str) and case != "tide" for case in cases):
        parser.error("Of the loads, only tide can be compared")
    allow_many_connections()
    with ExitStack() as running:
        sides = []
        for checkout in (args.baseline, Path(__file__).parents[1]):
            server = serve(checkout, args.model, flags)
            running.callback(server.stop)
            sides.append(Side(server, args.model, args.decode_steps))
            server.wait_until_ready()  # in turn, since each measures the host's rates as it starts
        for side in sides:
            side.warm_up()
        verdicts = [is_no_slower(*sides, case, args.pairs) for case in cases]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
