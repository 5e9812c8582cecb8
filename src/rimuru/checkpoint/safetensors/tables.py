"""The tensors of an n-gram table, which is never loaded."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rimuru.blocks.ngrams import TABLE_MODULE, NgramBlock
from rimuru.checkpoint.safetensors.headers import FLOAT_TYPES, StoredTensor
from rimuru.checkpoint.safetensors.packing import Wanted

_MAX_SHARDS = 4096


class TableTensors(NamedTuple):
    parts: list[Wanted]  # runs of its rows
    scale: Wanted | None
    constants: dict[str, tuple[int, ...]]  # that the config gives the hashes, by their tensors' names

    @property
    def wanted(self) -> list[Wanted]:
        constants = (Wanted(name, (len(values),), ("I64",)) for name, values in self.constants.items())
        return [*self.parts, *filter(None, [self.scale]), *constants]


def table_tensors(base: str, block: NgramBlock, stored: Mapping[str, StoredTensor]) -> TableTensors:
    """`base` is the layer's prefix. A table in FP8 has one scale, whatever the config says of the rest."""
    module, rows = base + TABLE_MODULE, block.table_rows
    runs = {f"{module}.weight": rows}
    if f"{module}.weight" not in stored:
        shard = stored.get(f"{module}.shard_0.weight")  # all are as long, but for the last
        step = max(shard.shape[0] if shard and shard.shape else rows, -(-rows // _MAX_SHARDS))
        runs = {f"{module}.shard_{top // step}.weight": min(step, rows - top) for top in range(0, rows, step)}
    first, scale = stored.get(next(iter(runs))), stored.get(f"{module}.weight_scale")
    allowed = (*FLOAT_TYPES, "F8_E4M3")
    types = (first.dtype,) if first and first.dtype in allowed else allowed
    shape = scale.shape if scale and math.prod(scale.shape) == 1 else (1,)
    return TableTensors(
        [Wanted(name, (count, block.row_values), types) for name, count in runs.items()],
        Wanted(f"{module}.weight_scale", shape) if scale or types == ("F8_E4M3",) else None,
        {base + name: values for name, values in block.constants().items() if base + name in stored},
    )
