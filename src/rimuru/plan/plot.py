"""A simulated workload's pool, by holder over time."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rimuru.errors import StartupError
from rimuru.utils.plotting import save_figure, stack_pool


def write_plot(plan: dict[str, Any], path: Path) -> None:
    points = plan["workload"]["timeline"]
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(f"{plan['model']}, simulated", parse_math=False)
    axes = figure.add_subplot()
    seconds, pools = ([point[key] for point in points] for key in ("seconds", "pool_bytes"))
    stack_pool(axes, seconds, pools, step="pre")
    axes.margins(0)
    figure.legend(loc="outside right center")
    try:
        save_figure(figure, path)
    except OSError as error:
        raise StartupError(f"Cannot write {path} ({error.strerror}): choose another --plot") from None
