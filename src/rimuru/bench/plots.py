"""A run's results as one picture: a row for the timed cases, for each sweep of rates, and for each load."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rimuru.bench.errors import BenchError
from rimuru.bench.latency import PhaseResult
from rimuru.bench.report import CaseResult, Report
from rimuru.utils.plotting import save_figure, stack_pool

_Panel = Callable[[Axes], None]


def write_plots(report: Report, path: Path) -> None:
    try:
        save_figure(draw(report), path)
    except OSError as error:
        raise BenchError(f"Cannot write {path} ({error.strerror}): choose another --plot") from None


def draw(report: Report) -> Figure:
    """At least one case must have a figure."""
    cases = [case for case in report.cases if isinstance(case, CaseResult)]
    rows: list[tuple[str, list[_Panel]]] = []
    if timed := [case for case in cases if not case.phases]:
        units = dict.fromkeys((case.case.partition("-")[0], case.unit) for case in timed)
        rows.append(("", [partial(_bars, timed, *kind) for kind in units]))
    for kind in ("sharegpt", "trace"):
        swept = {
            case.request_rate: case.phases[0]
            for case in cases
            if case.request_rate and case.phases and case.case.startswith(kind)
        }
        if len(swept) > 1:
            sweep = dict(sorted(swept.items()))
            rows.append(
                (
                    kind,
                    [
                        partial(_throughput, sweep),
                        *(partial(_by_rate, sweep, key) for key in ("ttft", "tpot")),
                    ],
                )
            )
    rows += [(case.case, _load_panels(case.phases)) for case in cases if case.phases]

    columns = max(len(panels) for _, panels in rows)
    figure = Figure(figsize=(4.2 * columns, 3 * len(rows) + 0.4), layout="constrained")
    figure.suptitle(report.model, parse_math=False)
    grid = figure.add_gridspec(len(rows), columns)
    for row, (title, panels) in enumerate(rows):
        for column, panel in enumerate(panels):
            axes = figure.add_subplot(grid[row, column], title=title)
            panel(axes)
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return figure


def _bars(timed: Sequence[CaseResult], kind: str, unit: str, axes: Axes) -> None:
    cases = [case for case in timed if case.case.startswith(kind)]
    axes.bar(
        range(len(cases)),
        [case.figure for case in cases],
        tick_label=[case.case.partition("-")[2] for case in cases],
    )
    if limits := {place: case.limit.figure for place, case in enumerate(cases) if case.limit}:
        axes.plot([*limits], [*limits.values()], "k_", markersize=20, label="limit")
        axes.legend()
    axes.set(title=kind, xlabel="requests" if kind == "decode" else "prompt tokens", ylabel=unit)


def _throughput(sweep: dict[float, PhaseResult], axes: Axes) -> None:
    axes.plot([*sweep], [phase.output_throughput for phase in sweep.values()], "o-")
    axes.set(xlabel="requests a second", ylabel="output tok/s")


def _by_rate(sweep: dict[float, PhaseResult], key: str, axes: Axes) -> None:
    spreads = {rate: spread for rate, phase in sweep.items() if (spread := getattr(phase, key))}
    for name in ("mean", "p50", "p99"):
        axes.plot([*spreads], [1000 * getattr(spread, name) for spread in spreads.values()], "o-", label=name)
    axes.legend()
    axes.set(xlabel="requests a second", ylabel=f"{key.upper()}, ms")


def _load_panels(phases: Sequence[PhaseResult]) -> list[_Panel]:
    panels: list[_Panel] = [partial(_by_request, phases, key) for key in ("ttft", "tpot")]
    points = [point for phase in phases if phase.server for point in phase.server.timeline]
    if points:
        panels.append(partial(_running, {point.seconds: point.running for point in points}))
    if pools := {point.seconds: point.pool_bytes for point in points if point.pool_bytes}:
        panels.append(partial(_pool, pools))
    return panels


def _by_request(phases: Sequence[PhaseResult], key: str, axes: Axes) -> None:
    requests = [request for phase in phases for request in phase.requests]
    known = [request for request in requests if request[key] is not None]
    axes.plot([each["sent"] for each in known], [1000 * each[key] for each in known], ".")
    if failed := [request["sent"] for request in requests if request["error"]]:
        axes.plot(failed, [0] * len(failed), "rx", clip_on=False, label="failed")
        axes.legend()
    axes.set(xlabel="sent at, s", ylabel=f"{key.upper()}, ms")


def _running(running: dict[float, float], axes: Axes) -> None:
    axes.plot([*running], [*running.values()])
    axes.set(xlabel="time, s", ylabel="running requests")


def _pool(pools: dict[float, dict[str, float]], axes: Axes) -> None:
    stack_pool(axes, [*pools], pools.values())
    axes.legend(loc="lower right", fontsize="small")
