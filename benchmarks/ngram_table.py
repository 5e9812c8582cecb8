"""How fast an n-gram table's rows are read, and what reading ahead gains a long prompt and costs decoding.

    python -m benchmarks.ngram_table FOLDER

It writes a table of Flash-Next's rows into the folder, which should lie on the disk to be measured, and
deletes it afterwards. It needs no GPU: a sleep stands for each pass's arithmetic. The cases take turns.
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.disk_tier import evict
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.reference.rows import request_rows
from rimuru.quant.tables import StoredTable
from rimuru.utils.units import GIB, MIB

HEADS, COLUMNS = 16, 160
DECODE_STEPS = 32


def write_table(path: Path, gib: int) -> StoredTable:
    piece = os.urandom(16 * MIB)
    with path.open("wb") as file:
        file.writelines([piece] * (gib * GIB // len(piece)))
    return StoredTable(((path, 0),), gib * GIB // (COLUMNS * torch.bfloat16.itemsize), COLUMNS, "BF16")


def fetch(reader: RowReader, ids: torch.Tensor) -> float:
    """Seconds."""
    reader.mailbox.ids[: len(ids)] = ids
    began = time.perf_counter()
    request_rows(torch.zeros(len(ids)), reader.mailbox)
    reader.wait()
    reader.check()
    return time.perf_counter() - began


def prompt_seconds(reader: RowReader, passes: torch.Tensor, computing: float, ahead: bool) -> float:
    began = time.perf_counter()
    for number, ids in enumerate(passes):
        if ahead:
            reader.read_ahead(passes[number + 1 : number + 2])
        fetch(reader, ids)
        time.sleep(computing)
    return time.perf_counter() - began


def decode_seconds(reader: RowReader, passes: torch.Tensor, ahead: bool) -> float:
    """Of a step that comes in place of the prompt that is being read ahead, which is the worst case."""
    waits = []
    for ids, expected in zip(passes[0].split(1), passes[1:].flatten().chunk(DECODE_STEPS), strict=False):
        if ahead:
            reader.read_ahead(expected)
        fetch(reader, passes[0, -1:])  # the request that reading ahead follows
        time.sleep(0.003)
        waits.append(fetch(reader, ids))
    return median(waits)


def measure(reader: RowReader, table: StoredTable, args: argparse.Namespace) -> Iterator[tuple[str, float]]:
    def cold_passes() -> torch.Tensor:
        evict([table.runs[0][0]])
        return torch.randint(table.run_rows, (args.passes, args.tokens, HEADS))

    ids = cold_passes()[0]
    for kind in ("cold", "cached"):
        yield f"Rows a second, {kind}", ids.numel() / fetch(reader, ids)
    for ahead, kind in enumerate(("on demand", "read ahead")):
        seconds = prompt_seconds(reader, cold_passes(), args.pass_seconds, bool(ahead))
        yield f"A prompt's tokens a second, {kind}", args.passes * args.tokens / seconds
    for ahead, kind in enumerate(("alone", "beside reading ahead")):
        yield f"A decode step's rows in µs, {kind}", 1e6 * decode_seconds(reader, cold_passes(), bool(ahead))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gib", type=int, default=16, help="the table's size")
    parser.add_argument("--tokens", type=int, default=8192, help="in a pass")
    parser.add_argument(
        "--passes", type=int, choices=range(2, 65), metavar="N", default=4, help="in a prompt"
    )
    parser.add_argument("--pass-seconds", type=float, default=0.66, help="of arithmetic")
    parser.add_argument("--rounds", type=int, default=9)
    args, figures = parser.parse_args(), defaultdict(list)
    with TemporaryDirectory(dir=args.folder) as folder:
        table = write_table(Path(folder, "table"), args.gib)
        with closing(RowReader(table, HEADS, args.tokens, torch.bfloat16, torch.device("cpu"))) as reader:
            for _ in range(args.rounds):
                for title, figure in measure(reader, table, args):
                    figures[title].append(figure)
    for title, own in figures.items():
        print(f"{title:50}{median(own):12,.0f}   ({min(own):,.0f} to {max(own):,.0f})")


if __name__ == "__main__":
    main()
