"""The set of kernels that an engine runs on. `reference` documents each one."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Literal

_MODULES = (
    "attention",
    "conv",
    "gates",
    "mailbox",
    "misses",
    "moe",
    "pages",
    "quantised",
    "recurrent",
    "residual",
    "rope",
    "window",
)

Kernel = Callable[..., None]


@dataclass(frozen=True)
class Kernels:
    embed: Kernel
    add_norm: Kernel
    rope: Kernel
    rope_and_store: Kernel
    attend: Kernel
    attend_in_window: Kernel
    quantised_linear: Kernel
    sigmoid_gate: Kernel
    convolve: Kernel
    recur: Kernel
    gate_and_norm: Kernel
    swiglu: Kernel
    route: Kernel
    expert_mlp: Kernel
    combine: Kernel
    plan_misses: Kernel
    copy_pages: Kernel
    fetch_pages: Kernel
    post_to_cpu: Kernel
    await_cpu: Kernel


def load_kernels(package: Literal["gpu", "reference"]) -> Kernels:
    """Imports on demand, since a machine without a GPU need not have Triton."""
    found = {}
    for module in _MODULES:
        found.update(vars(import_module(f"rimuru.kernels.{package}.{module}")))
    return Kernels(**{field.name: found[field.name] for field in fields(Kernels)})
