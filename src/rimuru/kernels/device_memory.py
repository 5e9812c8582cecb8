"""The device's large allocations. In sleep mode their memory can be given back while their addresses stay.

CUDA graphs and tensor views hold those addresses, so nothing has to be made again on waking.
"""

import ctypes
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from rimuru.errors import StartupError

Use = Literal["pool", "dense weights", "tables", "activations"]

# From cuda.h.
_OUT_OF_MEMORY, _ALLOCATION_PINNED, _LOCATION_DEVICE, _READ_WRITE, _RECOMMENDED_GRANULARITY = 2, 1, 1, 3, 1
_LIMIT_STACK_SIZE = 0
_NO_FLAGS = c_uint64(0)


class DeviceMemory:
    """From torch's allocator, for as long as a tensor refers to it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def take(self, nbytes: int, use: Use) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def table(self, values: Tensor) -> Tensor:
        """A copy that never changes."""
        return self.take(values.nbytes, "tables").view(values.dtype).view(values.shape).copy_(values)


class ReleasableMemory(DeviceMemory):
    """Zero at first, and held until `close`. From `release` until `acquire`, nothing may touch it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.taken: dict[Use, list[Tensor]] = defaultdict(list)
        self._regions: list[_CardRegion | _PoisonedRegion] = []
        self._stack = c_size_t(0)  # each thread's, while they are released

    def take(self, nbytes: int, use: Use) -> Tensor:
        region = _CardRegion(nbytes, self.device) if self.device.type == "cuda" else _PoisonedRegion(nbytes)
        self._regions.append(region)
        self.taken[use].append(region.bytes)
        return region.bytes.zero_()

    def release(self) -> None:
        for region in self._regions:
            region.release()

    def release_stacks(self) -> int:
        """The context reserves a stack for every thread that the card can hold. Returns their bytes.

        Until `acquire`, no kernel of this process may run.
        """
        if self.device.type != "cuda":
            return 0
        before = torch.cuda.mem_get_info(self.device)[0]
        _call("cuCtxGetLimit", byref(self._stack), _LIMIT_STACK_SIZE)
        _call("cuCtxSetLimit", _LIMIT_STACK_SIZE, c_size_t(0))
        return max(0, torch.cuda.mem_get_info(self.device)[0] - before)

    def acquire(self) -> None:
        """The bytes mean nothing. After `torch.OutOfMemoryError`, `release` gives back what was had."""
        for region in self._regions:
            region.acquire()
        if self._stack:
            _call("cuCtxSetLimit", _LIMIT_STACK_SIZE, self._stack)
            self._stack.value = 0

    def close(self) -> None:
        self.taken.clear()
        while self._regions:
            self._regions.pop().close()


class _PoisonedRegion:
    """A CPU has no memory of its own to give back. It loses the bytes all the same: each becomes a NaN's."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = torch.empty(nbytes, dtype=torch.uint8)

    def acquire(self) -> None:
        pass

    def release(self) -> None:
        self.bytes.fill_(0xFF)

    def close(self) -> None:
        pass


class _Properties(ctypes.Structure):
    """`CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """`CUmemAccessDesc`."""

    _fields_ = (("location_type", c_int), ("location", c_int), ("flags", c_int))


class _CardRegion:
    """A range of the card's virtual addresses, with or without memory behind it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # gives this thread the context that the driver's calls need
        self._device, self._is_mapped = device, False
        self._properties = _Properties(_ALLOCATION_PINNED, 0, _LOCATION_DEVICE, device.index)
        unit, self._address = c_size_t(), c_uint64()
        _call("cuMemGetAllocationGranularity", byref(unit), byref(self._properties), _RECOMMENDED_GRANULARITY)
        self._size = c_size_t(-(-max(nbytes, 1) // unit.value) * unit.value)
        _call("cuMemAddressReserve", byref(self._address), self._size, unit, c_uint64(0), _NO_FLAGS)
        self.acquire()
        whole = torch.as_tensor(_DeviceArray(self._address.value, self._size.value), device=device)
        assert whole.data_ptr() == self._address.value, "torch made a copy"
        self.bytes = whole[:nbytes]

    def acquire(self) -> None:
        handle, access = c_uint64(), _Access(_LOCATION_DEVICE, self._device.index, _READ_WRITE)
        _call("cuMemCreate", byref(handle), self._size, byref(self._properties), _NO_FLAGS)
        try:
            _call("cuMemMap", self._address, self._size, c_size_t(0), handle, _NO_FLAGS)
        finally:
            _call("cuMemRelease", handle)  # the memory lasts for as long as it is mapped
        self._is_mapped = True
        _call("cuMemSetAccess", self._address, self._size, byref(access), c_size_t(1))

    def release(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize(self._device)  # unmapping does not wait for kernels
            _call("cuMemUnmap", self._address, self._size)
            self._is_mapped = False

    def close(self) -> None:
        self.release()
        _call("cuMemAddressFree", self._address, self._size)


class _DeviceArray:
    """Torch makes a tensor of this without a copy."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA is out of memory.")
    if status:
        raise StartupError(
            f"Sleep needs CUDA's virtual memory, but {name} gave error {status}: update the driver, or start "
            "without --enable-sleep-mode and --sleep-idle-seconds"
        )
