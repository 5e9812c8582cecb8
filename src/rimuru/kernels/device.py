"""Chooses the device, and accounts for its memory as `nvidia-smi` would: CUDA context included."""

import dataclasses
import logging
import os
from contextlib import suppress

import pynvml
import torch

from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.utils.units import MIB, format_size

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = (8, 0)
_ASSUMED_CONTEXT = 768 * MIB


def choose_device(name: str) -> torch.device:
    """With "auto", the CPU is chosen only where there is no NVIDIA card, or where the user has hidden all."""
    if name != "cpu" and not torch.cuda.is_available() and (reason := _why_unusable()):
        raise StartupError(f"{reason}; or use --device cpu, which is far slower")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartupError(
            f"--device is {name}, but torch {torch.__version__} sees {count} CUDA devices: "
            "check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_CAPABILITY:
        raise StartupError(
            f"{torch.cuda.get_device_name(index)} has compute capability {capability[0]}.{capability[1]}, "
            "and the kernels need 8.0 (Ampere) or later: use a newer card, or --device cpu"
        )
    return torch.device("cuda", index)


def _why_unusable() -> str | None:
    """Why torch sees no card. `None` if there is none to see."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return None
        driver, newest = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return None
        return "NVIDIA's driver was updated while its old kernel module is still loaded: restart the machine"
    problem = (
        f"This machine has an NVIDIA card, whose driver {driver} supports CUDA up to "
        f"{newest // 1000}.{newest % 1000 // 10}, but torch {torch.__version__}"
    )
    if torch.version.cuda is None:
        return f"{problem} is built without CUDA: install a CUDA build of torch"
    return (
        f"{problem}, built for CUDA {torch.version.cuda}, cannot use it: update the driver, install a torch "
        "built for the driver's CUDA, or correct CUDA_VISIBLE_DEVICES"
    )


def with_cap_in_bytes(config: EngineConfig) -> EngineConfig:
    """Turns a share of the card into `device_memory`, which is all that the budget knows."""
    if (share := config.gpu_memory_utilization) is None:
        return config
    device = choose_device(config.device)
    if device.type == "cpu":
        logger.warning("Ignoring --gpu-memory-utilization: the engine runs on the CPU")
        return config
    cap = max(int(share * torch.cuda.get_device_properties(device).total_memory), 1)
    logger.info("--gpu-memory-utilization %g stands for --device-memory %s", share, format_size(cap))
    return dataclasses.replace(config, device_memory=cap, gpu_memory_utilization=None)


class CardMemory:
    """Make it before the first CUDA call that creates a context."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = None
        others = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            )
            others = pynvml.nvmlDeviceGetMemoryInfo(self._handle).used
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        self._free_at_start = self.free()
        # Containers hide which process holds what. Then the context is what the card's usage just grew by.
        grown = 0 if others is None else pynvml.nvmlDeviceGetMemoryInfo(self._handle).used - others
        self._used_at_start = grown if grown > 0 else _ASSUMED_CONTEXT + torch.cuda.memory_reserved(device)

    def free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def used(self) -> int:
        """By this process."""
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
                    if process.pid == os.getpid() and process.usedGpuMemory:
                        return process.usedGpuMemory
        return self._used_at_start + self._free_at_start - self.free()
