"""Which models, in which formats, suit one machine: as the JSON that docs/planning.md lists, and as text."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rimuru.checkpoint.dense_rounding import with_rounded_dense
from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.plan.fit import Fit, fit
from rimuru.plan.known import KNOWN_CONFIGS, Edition, expert_bytes, known_editions
from rimuru.plan.machines import Machine
from rimuru.plan.speed import Speeds
from rimuru.utils.units import GIB

USEFUL_CONTEXT = 8192  # tokens; a model that leaves room for fewer is not suggested
_MOST_RAM_GIB = 4096


def _useful_fit(edition: Edition, config: EngineConfig, machine: Machine, may_use_disk: bool = False) -> Fit:
    spec = with_rounded_dense(edition.spec, config.dense_quantization)
    fitted = fit(spec, replace(config, quantization=edition.quantization), machine.card, machine.memory)
    if fitted.longest_context < min(USEFUL_CONTEXT, fitted.needs.max_model_len):
        raise StartupError(f"it leaves room for a context of only {fitted.longest_context:,} tokens")
    if fitted.needs.uses_disk and not may_use_disk:
        raise StartupError("RAM cannot hold its experts")
    return fitted


def without_disk(edition: Edition, config: EngineConfig, machine: Machine) -> dict[str, Any] | None:
    """The model's row on this machine with more RAM: the fewest GiB, in `ram_bytes`, that need no disk."""

    def with_ram(gib: int) -> tuple[Edition, EngineConfig, Machine]:
        settings = replace(config, host_memory=gib * GIB, expert_host_memory=None)
        return edition, settings, replace(machine, memory=None)

    def suffices(gib: int) -> bool:
        try:
            _useful_fit(*with_ram(gib))
        except StartupError:
            return False
        return True

    gib = 1 + bisect_left(range(1, _MOST_RAM_GIB + 1), True, key=suffices)
    return None if gib > _MOST_RAM_GIB else appraise(*with_ram(gib)) | {"ram_bytes": gib * GIB}


def appraise(
    edition: Edition, config: EngineConfig, machine: Machine, may_use_disk: bool = False
) -> dict[str, Any]:
    """Raises the `StartupError` that the server would. Of a model that uses the disk it gives no speed."""
    spec = with_rounded_dense(edition.spec, config.dense_quantization)
    fitted = _useful_fit(edition, config, machine, may_use_disk)
    experts, speed, share = fitted.needs.experts, None, None
    if machine.card is not None:
        decode = Speeds.on(machine, fitted).decode(1)
        speed = decode and 1 / decode.step_seconds
        share = (experts.permanent + len(fitted.slots.slots)) / experts.total if experts.total else 1.0
    elif machine.cpu.threads and not fitted.needs.uses_disk:
        speed = machine.cpu.read / _bytes_per_token(spec)
    return {
        "model": edition.model,
        "quantization": edition.quantization,
        "format": next(
            (own.code for each in spec.expert_formats for own in each if own.quantised), spec.dtype
        ),
        "download_bytes": _dense_bytes(edition.stored)
        + expert_bytes(edition.stored)
        + edition.stored.table_bytes
        + (sum(tower.stage_bytes(spec.dtype)) if (tower := spec.tower) else 0),
        "resident_share": share,
        "longest_context": fitted.longest_context,
        "tokens_per_second": speed,
    }


def fitting(editions: Iterable[Edition], config: EngineConfig, machine: Machine) -> Iterator[dict[str, Any]]:
    """Those that need no disk, up to the first that the GPU holds whole: a smaller one would only lose."""
    for edition in editions:
        try:
            row = appraise(edition, config, machine)
        except StartupError:
            continue
        yield row
        if row["resident_share"] == 1:
            return


def survey(config: EngineConfig, machine: Machine) -> dict[str, Any]:
    rows = {name: list(fitting(known_editions(name), config, machine)) for name in KNOWN_CONFIGS}
    models = [row for own in rows.values() for row in own]
    return {"fits": bool(models), "models": models, "too_large": [name for name in rows if not rows[name]]}


def table_lines(rows: list[dict[str, Any]]) -> list[str]:
    has_gpu = rows[0]["resident_share"] is not None
    table = [["rimuru serve ...", "Format", "Download", "Context", "On the GPU", "tok/s"]]
    for row in rows:
        speed = f"{'' if has_gpu else 'under '}{row['tokens_per_second'] or 0:,.0f}"
        table.append(
            [
                row["model"] + (f" -q {row['quantization']}" if row["quantization"] else ""),
                row["format"],
                f"{row['download_bytes'] / GIB:,.1f} GiB",
                f"{row['longest_context']:,}",
                f"{row['resident_share']:.0%}" if has_gpu else "none",
                "unknown" if row["tokens_per_second"] is None else speed,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in table]
    basis = "estimates" if has_gpu else "the most that the RAM's rate allows, and real ones are well below"
    lines += ["", f"Speeds are for one request. They are {basis}."]
    if any(row["quantization"] for row in rows):
        lines.append("-q rounds the experts while they load, which costs some accuracy.")
    return lines


def _dense_bytes(spec: ModelSpec) -> int:
    return sum(spec.dense_bytes(spec.dtype).values())


def _bytes_per_token(spec: ModelSpec) -> float:
    """The weights that one token reads."""
    unread = 0 if spec.tied_head else spec.dense_bytes(spec.dtype)["embedding"]
    return _dense_bytes(spec) - unread + expert_bytes(spec) * spec.top_k / (spec.num_experts or 1)
