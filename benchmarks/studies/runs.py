"""What the studies share: running `rimuru bench`, their servers' flags, and showing results."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.utils.units import GIB

CAP_GIB = 32
CAPPED = ("--device-memory", f"{CAP_GIB}GiB")
PUBLISHED = ("--memory-policy", "threshold", "--expert-loading", "stream", "--cpu-threads", "0")
# A quarter of the layers, with a quarter of the pool and of the host tier that the cap gives the whole.
_QUARTER = ("--max-num-batched-tokens", "16384", "--kv-offloading-size", "1", "--pool-memory")
QUARTERS = {
    "qwen3-30b-a3b": ("standin:qwen3-30b-a3b:12", *_QUARTER, "7GiB"),
    "qwen3.5-35b-a3b": ("standin:qwen3.5-35b-a3b:10", *_QUARTER, "6.5GiB"),
}


@dataclass(frozen=True)
class Lab:
    folder: Path
    dataset: str | None
    tokenizer: str

    @property
    def sharegpt(self):
        return "--dataset-path", self.dataset, "--tokenizer", self.tokenizer

    def measure(self, name, model, *flags):
        """The run's cases by name."""
        path = self.folder / f"{name}.json"
        if _cases(path) is None:
            command = [
                "-m",
                "rimuru",
                "bench",
                model,
                "--no-rates",
                "--no-speculation",
                "--output",
                path,
                *flags,
            ]
            subprocess.run([sys.executable, *map(str, command)], check=False)
        if (cases := _cases(path)) is None:
            sys.exit(f"The run {name} failed: see its output above")
        return cases

    def save(self, figure, name):
        figure.savefig(path := self.folder / f"{name}.png", dpi=100)
        print(f"Drew {path}\n")


def _cases(path):
    result = json.loads(path.read_text()) if path.exists() else {}
    cases = result.get("cases", [])
    failed = any("error" in case or any(each["failed"] for each in case["phases"] or ()) for case in cases)
    return {case["case"]: case for case in cases} if result.get("finished") and not failed else None


def fixed_split(model, kv_gib):
    """The flags that leave requests this much of the pool that the planner expects under the cap."""
    fitted = fit(StandIn(model).spec(), EngineConfig(device_memory=CAP_GIB * GIB), Machine().card)
    experts = (fitted.pool_bytes - kv_gib * GIB) // fitted.slots.slot_bytes
    return "--memory-policy", "fixed", "--resident-experts", experts


def print_table(header, rows):
    """As Markdown."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(_cell, row)), "|")


def _cell(value):
    if isinstance(value, str):
        return value
    if isinstance(value, tuple):
        return " / ".join(map(_cell, value))
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def panels(title, columns, rows=1):
    figure = Figure(figsize=(3.7 * columns, 2.9 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns)


def bars(axes, values, title):
    """`values` are by label. The bar of `auto` stands out."""
    colours = ["C0" if "auto" in label else "0.65" for label in values]
    drawn = axes.barh([*values], [*values.values()], color=colours)
    axes.bar_label(drawn, map(_cell, values.values()), padding=2)
    axes.set(title=title, xlim=(0, 1.22 * max(values.values())))
    axes.invert_yaxis()
