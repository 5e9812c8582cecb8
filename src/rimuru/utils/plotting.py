"""What the plots of `rimuru bench` and `rimuru plan` share. Importing it does not import matplotlib."""

from collections.abc import Collection, Mapping
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rimuru.records import HOLDERS
from rimuru.utils.atomic import atomic_write
from rimuru.utils.units import GIB

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def save_figure(figure: "Figure", path: Path) -> None:
    figure.savefig(image := BytesIO(), format=path.suffix[1:])
    atomic_write(path, image.getvalue())


def stack_pool(
    axes: "Axes", seconds: list[float], pools: Collection[Mapping[str, float]], **style: Any
) -> None:
    """The pool by holder over time. A holder has the same colour in every plot."""
    held = {holder: [pool[holder] / GIB for pool in pools] for holder in HOLDERS}
    used = [holder for holder in HOLDERS if any(held[holder])]
    colours = [f"C{HOLDERS.index(holder)}" for holder in used]
    axes.stackplot(seconds, *(held[holder] for holder in used), labels=used, colors=colours, **style)
    axes.set(xlabel="time, s", ylabel="pool, GiB")
