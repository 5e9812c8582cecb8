"""How a model splits over ranks: how many can share it, and what belongs to each. No tensors."""

from dataclasses import replace

from rimuru.blocks.moe import MoEBlock
from rimuru.blocks.weights import Axis
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import Format


def valid_sizes(spec: ModelSpec) -> list[int]:
    axes, cuts = _splits(spec)
    most = min(axis.units for axis in axes if not axis.repeats)
    return [size for size in range(1, most + 1) if _obstacle(axes, cuts, size) is None]


def slice_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """What one of `size` ranks holds, as a model of its own. Raises `StartupError` for an invalid size."""
    if size == 1:
        return spec
    if obstacle := _obstacle(*_splits(spec), size):
        raise StartupError(
            f"--tensor-parallel-size is {size}, but {obstacle}: "
            f"use one of {', '.join(map(str, valid_sizes(spec)))}"
        )
    return replace(spec, layers=tuple(tuple(block.sliced(size) for block in layer) for layer in spec.layers))


def check_shard(spec: ModelSpec, shard: Shard) -> None:
    if not 0 <= shard.rank < shard.size:
        raise ValueError(f"{shard} has a rank outside its size")
    slice_spec(spec, shard.size)


def share(shard: Shard, axis: Axis) -> range:
    """The rank's indices. Neighbours repeat a unit if there are too few."""
    if not axis.split:
        return range(axis.length)
    first = shard.rank * axis.units // shard.size
    return range(first * axis.size, (first + max(1, axis.units // shard.size)) * axis.size)


def expert_share(block: MoEBlock, shard: Shard) -> tuple[range, int]:
    """The rank's part of an expert's width, and how much at the start of that belongs to other ranks."""
    width = block.slice_width(shard.size)
    first = min(shard.rank * width, block.width - width)
    return range(first, first + width), min(shard.rank * width - first, width)


def _splits(spec: ModelSpec) -> tuple[list[Axis], list[tuple[Format, int]]]:
    """The axes that ranks share out, and the format and width of each matrix whose columns they share."""
    axes, cuts = [], []
    for weight in spec.weights.values():
        for piece in weight.pieces:
            axes += [axis._replace(size=1) for axis in (piece.rows, *piece.columns) if axis.split]
            cuts += [(spec.dense_format, axis.length) for axis in piece.columns if axis.split]
    for block in spec.moe_blocks.values():
        if block.overlap_unit is None:
            axes.append(Axis(block.width, split="expert columns"))
            cuts.insert(0, (block.formats.down, block.width))
    return list(dict.fromkeys(axes)), list(dict.fromkeys(cuts))


def _obstacle(axes: list[Axis], cuts: list[tuple[Format, int]], size: int) -> str | None:
    if size == 1:
        return None
    if any(axis.units % size and (size % axis.units or not axis.repeats) for axis in axes):
        return ", ".join(f"{axis.units} {axis.split}" for axis in axes) + f" do not split {size} ways"
    return next(filter(None, (format.cut_obstacle(columns, size) for format, columns in cuts)), None)
