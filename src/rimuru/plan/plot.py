"""A simulated workload's pool, by holder over time."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rimuru.errors import StartupError
from rimuru.records import HOLDERS
from rimuru.units import GIB


def write_plot(plan: dict[str, Any], path: Path) -> None:
    points = plan["workload"]["timeline"]
    held = {holder: [point["pool_bytes"][holder] / GIB for point in points] for holder in HOLDERS}
    used = [holder for holder in HOLDERS if any(held[holder])]
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(f"{plan['model']}, simulated", parse_math=False)
    axes = figure.add_subplot(xlabel="time, s", ylabel="pool, GiB")
    axes.stackplot(
        [point["seconds"] for point in points],
        *(held[holder] for holder in used),
        labels=used,
        colors=[f"C{HOLDERS.index(holder)}" for holder in used],
        step="pre",
    )
    axes.margins(0)
    figure.legend(loc="outside right center")
    try:
        figure.savefig(path)
    except OSError as error:
        raise StartupError(f"Cannot write {path} ({error.strerror}): choose another --plot") from None
