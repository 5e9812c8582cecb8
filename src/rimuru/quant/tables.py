"""Tables that stay on disk, and are read a few rows at a time."""

from pathlib import Path
from typing import NamedTuple

from rimuru.quant.ggml import GGML_TYPES

# Safetensors files give the first four the same names.
_NAMES = ("BF16", "F16", "F32", "F8_E4M3", "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL")
ROW_TYPES = {kind.name: kind for kind in GGML_TYPES.values() if kind.name in _NAMES}


class StoredTable(NamedTuple):
    """Its rows lie end to end in runs of `run_rows`, of which the last may be shorter."""

    runs: tuple[tuple[Path, int], ...]  # the file of each, and its first byte there
    run_rows: int
    columns: int
    type: str  # a key of `ROW_TYPES`
    scale: float = 1.0  # multiplies every value

    @property
    def row_bytes(self) -> int:
        return ROW_TYPES[self.type].nbytes(self.columns)
