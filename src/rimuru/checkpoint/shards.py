"""Which rows and columns of a weight belong to a rank."""

from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec


def check_shard(spec: ModelSpec, shard: Shard) -> None:
    if not 0 <= shard.rank < shard.size:
        raise ValueError(f"{shard} has a rank outside its size")
    widths = [width for width in (spec.expert_width, spec.shared_width, spec.dense_width) if width]
    divided, repeatable = {"query heads": spec.num_heads}, {"KV heads": spec.num_kv_heads}
    if spec.recurrent is not None:
        divided["recurrent value heads"] = spec.recurrent.value_heads
        repeatable["recurrent key heads"] = spec.recurrent.key_heads
    sizes = [
        size
        for size in range(1, spec.num_heads + 1)
        if all(total % size == 0 for total in (*divided.values(), *widths))
        and all(total % size == 0 or size % total == 0 for total in repeatable.values())
    ]
    if shard.size not in sizes:
        heads = ", ".join(f"{count} {name}" for name, count in (divided | repeatable).items())
        raise StartupError(
            f"{heads} and MLP widths of {widths} do not split {shard.size} ways: "
            f"use one of {', '.join(map(str, sizes))}"
        )


def share(shard: Shard, units: int, unit_size: int = 1) -> range:
    """The rank's indices among `units` runs of `unit_size`. Neighbours repeat a unit if there are too few."""
    first = shard.rank * units // shard.size
    return range(first * unit_size, (first + max(1, units // shard.size)) * unit_size)
