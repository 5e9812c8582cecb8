"""How a model splits over ranks: how many can share it, and what belongs to each. No tensors."""

import math
from dataclasses import replace

from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import GROUP_MULTIPLE, Format


def valid_sizes(spec: ModelSpec) -> list[int]:
    return [size for size in range(1, spec.num_heads + 1) if _obstacle(spec, size) is None]


def slice_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """What one of `size` ranks holds, as a model of its own. Raises `StartupError` for an invalid size."""
    if obstacle := _obstacle(spec, size):
        raise StartupError(
            f"--tensor-parallel-size is {size}, but {obstacle}: "
            f"use one of {', '.join(map(str, valid_sizes(spec)))}"
        )
    if size == 1:
        return spec
    if recurrent := spec.recurrent:
        recurrent = replace(
            recurrent,
            key_heads=max(recurrent.key_heads // size, 1),
            value_heads=recurrent.value_heads // size,
        )
    expert_width = len(expert_share(spec, Shard(0, size))[0])
    return replace(
        spec,
        num_heads=spec.num_heads // size,
        num_kv_heads=max(spec.num_kv_heads // size, 1),
        recurrent=recurrent,
        expert_width=expert_width,
        expert_format=regrouped(spec.expert_format, expert_width),
        shared_width=spec.shared_width // size,
        dense_width=spec.dense_width // size,
    )


def check_shard(spec: ModelSpec, shard: Shard) -> None:
    if not 0 <= shard.rank < shard.size:
        raise ValueError(f"{shard} has a rank outside its size")
    slice_spec(spec, shard.size)


def regrouped(format: Format, columns: int) -> Format:
    """For slices of `columns` each. Smaller groups that repeat a scale hold exactly the same values."""
    return replace(format, group=math.gcd(format.group, columns)) if format.group else format


def share(shard: Shard, units: int, unit_size: int = 1) -> range:
    """The rank's indices among `units` runs of `unit_size`. Neighbours repeat a unit if there are too few."""
    first = shard.rank * units // shard.size
    return range(first * unit_size, (first + max(1, units // shard.size)) * unit_size)


def expert_share(spec: ModelSpec, shard: Shard) -> tuple[range, int]:
    """The rank's part of an expert's width, and how much at the start of that belongs to other ranks.

    Slices of gpt-oss's 90 groups are rounded up to whole groups, so the last one overlaps the one before.
    """
    if not _is_rounded_up(spec):
        return share(shard, spec.expert_width), 0
    group = spec.expert_format.group
    width = math.ceil(spec.expert_width / group / shard.size) * group
    first = min(shard.rank * width, spec.expert_width - width)
    return range(first, first + width), min(shard.rank * width - first, width)


def _is_rounded_up(spec: ModelSpec) -> bool:
    return spec.expert_format.code == "fp4" and spec.expert_width % spec.expert_format.group == 0


def _obstacle(spec: ModelSpec, size: int) -> str | None:
    if size == 1:
        return None
    mlps = [width for width in (spec.shared_width, spec.dense_width) if width]
    divided, repeatable = {"query heads": spec.num_heads}, {"KV heads": spec.num_kv_heads}
    mixers = [spec.num_heads * spec.head_size]
    if spec.recurrent is not None:
        divided["recurrent value heads"] = spec.recurrent.value_heads
        repeatable["recurrent key heads"] = spec.recurrent.key_heads
        mixers.append(spec.recurrent.value_width)
    experts = [] if _is_rounded_up(spec) else [spec.expert_width]
    widths = [*experts, *mlps]
    if any(total % size for total in (*divided.values(), *widths)) or any(
        total % size and size % total for total in repeatable.values()
    ):
        heads = ", ".join(f"{count} {name}" for name, count in (divided | repeatable).items())
        return heads + f" and MLP widths of {widths}" * bool(widths) + f" do not split {size} ways"
    # A block's last matrix is cut between its columns, along which the scales are grouped.
    cut = [(spec.expert_format, each) for each in experts] + [
        (spec.dense_format, each) for each in mlps + mixers
    ]
    for format, columns in cut:
        if format.ordered:
            return "activation order (desc_act) spreads each group of scales over every rank's columns"
        if format.group and columns // size % GROUP_MULTIPLE:
            return (
                f"{columns} columns of {format} would leave each rank {columns // size}, "
                f"which is no multiple of {GROUP_MULTIPLE}"
            )
    return None
