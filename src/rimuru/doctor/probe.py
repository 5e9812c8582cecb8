"""The process that makes `Findings`. It writes them to standard output, pickled, each time they grow."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pynvml
import torch
from huggingface_hub import constants

from rimuru.bench import rate_probe
from rimuru.doctor.checks import CardCheck, Findings
from rimuru.errors import StartupError
from rimuru.kernels import native
from rimuru.kernels.device import choose_device
from rimuru.kernels.pinned import HostBuffer
from rimuru.utils.direct_io import read_rate
from rimuru.utils.host_memory import available_host_memory
from rimuru.utils.units import GIB, MIB, format_size

# What other programs may be about to take must stay theirs.
_SHARE_OF_FREE_RAM = 0.25  # for each of the two buffers
_LEAST_FREE_ON_CARD = 3 * GIB  # for a context and 1 GiB of buffers
_LEAST_DISK_TRIAL = 256 * MIB
_MATRIX_SIDE, _PRODUCTS = 8192, 8


def probe(device: str) -> Iterator[Findings]:
    found = Findings(torch=str(torch.__version__), cuda=torch.version.cuda)
    found.instruction_set = next(iter(native.instruction_sets()), None)
    if reason := native.unavailable_reason():
        found.obstacles.append(f"There is no CPU lane, since {reason}")
    yield found
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        found.driver = pynvml.nvmlSystemGetDriverVersion()
    if torch.cuda.is_available():
        found.cards = [_card(index) for index in range(torch.cuda.device_count())]
    found.cards_are_known = True
    yield found
    if buffer_bytes := _buffer_bytes(found):
        card = _try_card(found, device, buffer_bytes)
        yield found
        found.rates = rate_probe.probe("cpu" if card is None else f"cuda:{card.index}", buffer_bytes)
        if card is not None:
            _read_link(card)  # again, since an idle card may narrow its link
            yield found
            found.flops = _flops()
    yield found
    found.disk_rate = _disk_rate()
    found.is_complete = True
    yield found


def _disk_rate() -> float | None:
    """Of the largest download, since a trial file's reads would show the drive's own cache."""
    with suppress(OSError):
        sizes = {path: path.stat().st_size for path in Path(constants.HF_HUB_CACHE).glob("*/blobs/*")}
        if max(sizes.values(), default=0) >= _LEAST_DISK_TRIAL:
            return read_rate(max(sizes, key=sizes.__getitem__))
    return None


def _buffer_bytes(found: Findings) -> int | None:
    available = available_host_memory().available
    for size in rate_probe.HOST_SIZES:
        if size <= _SHARE_OF_FREE_RAM * available:
            return size
    found.obstacles.append(
        f"Only {format_size(available)} of RAM is free, so no rate was measured: free some"
    )
    return None


def _try_card(found: Findings, device: str, buffer_bytes: int) -> CardCheck | None:
    """The card, if its rates can be measured without harm to its other users."""
    try:
        # Where torch sees no card, the report says why.
        if (device == "auto" and not found.cards) or (chosen := choose_device(device)).type == "cpu":
            return None
        found.chosen = card = found.cards[chosen.index]
        if card.free_bytes is not None and card.free_bytes < _LEAST_FREE_ON_CARD:
            raise StartupError(
                f"Only {format_size(card.free_bytes)} of cuda:{card.index} is free, so it was left alone: "
                "stop what uses it"
            )
        torch.cuda.set_device(chosen)
        with closing(HostBuffer(buffer_bytes)) as buffer:
            buffer.pin()
    except StartupError as error:
        found.obstacles.append(str(error))
        return None
    found.pinned_bytes = buffer_bytes
    return card


def _card(index: int) -> CardCheck:
    """Creates no CUDA context."""
    properties = torch.cuda.get_device_properties(index)
    card = CardCheck(index, properties.name, (properties.major, properties.minor), properties.total_memory)
    with suppress(pynvml.NVMLError):
        card.free_bytes = pynvml.nvmlDeviceGetMemoryInfo(_handle(index)).free
    _read_link(card)
    return card


def _read_link(card: CardCheck) -> None:
    with suppress(pynvml.NVMLError):
        handle = _handle(card.index)
        card.generation, card.lanes, card.most_lanes = (
            pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
            pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
            pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
        )


def _handle(index: int) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")


def _flops() -> float:
    matrix = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, dtype=torch.bfloat16, device="cuda")
    product = matrix @ matrix  # the first pays for setting up
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_PRODUCTS):
        torch.mm(matrix, matrix, out=product)
    end.record()
    end.synchronize()
    return _PRODUCTS * 2 * _MATRIX_SIDE**3 / start.elapsed_time(end) * 1000


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb", buffering=0) as output, suppress(KeyboardInterrupt):
        os.dup2(2, 1)  # for whatever a library prints
        try:
            for findings in probe(sys.argv[1]):
                output.write(pickle.dumps(findings))
        except StartupError as error:
            sys.exit(f"rimuru: error: {error}")
