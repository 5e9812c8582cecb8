"""Moving data and ordering work without making the host wait. On the CPU, all of it happens at once."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor


def staged(values: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor that `device` can copy from in stream order. Torch keeps it until the copy is done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def upload_pages(target: Tensor, starts: np.ndarray, source: Tensor, homes: np.ndarray, nbytes: int) -> None:
    """Queues a DMA copy of `nbytes` from each of `homes` to each of `starts`. Both tensors are bytes.

    `source` is pinned, and must outlive the copies.
    """
    for tensor, offsets in ((target, starts), (source, homes)):
        if ((offsets < 0) | (offsets > len(tensor) - nbytes)).any():
            raise IndexError(f"A page of {nbytes} bytes lies outside its buffer of {len(tensor)}")
    pairs = zip(starts.tolist(), homes.tolist(), strict=True)
    if not target.is_cuda:
        for start, home in pairs:
            target[start : start + nbytes] = source[home : home + nbytes]
        return
    # Through torch, queuing a small expert takes most of the time that the bus needs for it.
    copy, stream = _driver_copy(), torch.cuda.current_stream(target.device).cuda_stream
    on_device, on_host = target.data_ptr(), source.data_ptr()
    for start, home in pairs:
        if status := copy(on_device + start, on_host + home, nbytes, stream):
            raise RuntimeError(f"CUDA error {status} in a copy to {target.device}")


@cache
def _driver_copy() -> Callable[[int, int, int, int], int]:
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyHtoDAsync_v2
    copy.argtypes = ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return copy


def download(tensor: Tensor) -> Tensor:
    """Readable once the work queued so far is done."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class SideStream:
    """Work that runs beside the current stream. Inside a graph capture it becomes a branch of the graph."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._forked = False

    @contextmanager
    def fork(self) -> Iterator[None]:
        """What is queued inside starts after all that the current stream holds now."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._forked = True
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        if self._stream is not None and self._forked:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
            self._forked = False


class Marker:
    """The point that the current stream's queue has reached."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        self._time = time.perf_counter()
        if device.type == "cuda":
            # Blocking, so that a waiting host thread leaves its core to the CPU lane.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def hold_stream(self) -> None:
        """Makes the current stream wait for this point."""
        if self._event is not None:
            self._event.wait()

    def is_passed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Marker") -> float:
        """Both points must have been passed."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return earlier._event.elapsed_time(self._event) / 1000
