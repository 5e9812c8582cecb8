"""The pytest plugin of scripts/sanitize.sh, and its two small programs.

`python -m tests.kernels.sanitizing overrun` makes a kernel read past its buffer, for the sanitizer to find.
`python -m tests.kernels.sanitizing report FILE...` lists the kernels, and fails if the files lack any.
"""

import os
import re
import sys
from pathlib import Path

import rimuru

LAUNCHES = "RIMURU_LAUNCHES"  # the variable that names the file where launched kernels are listed


def name_of(kernel):
    """That of the Python function within, through any heuristics and autotuner."""
    return name_of(kernel.fn) if hasattr(kernel, "fn") else f"{kernel.__module__}.{kernel.__name__}"


def pytest_sessionstart():
    from triton.runtime.jit import KernelInterface

    from tests.support import kernels

    # The sanitizer sees only what leaves an allocation, and a far pool would be 9 GiB of room for mistakes.
    kernels.FAR = 1
    with_grid, seen = KernelInterface.__getitem__, set()

    def noting(kernel, grid):
        if (name := name_of(kernel)) not in seen:
            seen.add(name)
            with open(os.environ[LAUNCHES], "a") as file:
                print(name, file=file)
        return with_grid(kernel, grid)

    KernelInterface.__getitem__ = noting


def pytest_collection_modifyitems(items):
    """One type is enough: the one that is served, or the nearest that the interpreter has."""
    import torch

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float16
    items[:] = [
        item
        for item in items
        if not hasattr(item, "callspec") or item.callspec.params.get("dtype", dtype) == dtype
    ]


def launchable_kernels():
    """Other Triton functions are only called from these."""
    for path in sorted(Path(rimuru.__file__).with_name("kernels").glob("gpu/*.py")):
        source = path.read_text()
        for name in re.findall(r"^@triton\.jit.*?^def (\w+)", source, re.MULTILINE | re.DOTALL):
            if re.search(rf"\b{name}\[", source):
                yield f"rimuru.kernels.gpu.{path.stem}.{name}"


def report(files):
    launched = {name for file in files for name in Path(file).read_text().split()}
    ours = set(launchable_kernels())
    for name in sorted(ours | launched):
        print("ran    " if name in launched else "MISSING", name)
    print(f"{len(ours & launched)} of our {len(ours)} kernels ran")
    return int(not ours <= launched)


def overrun():
    import torch

    from rimuru.memory.geometry import PAGE_UNIT
    from tests.support.kernels import DEVICE, TRITON, ints

    source, target = (torch.zeros(PAGE_UNIT, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    TRITON.copy_pages(source, target, ints([1, 1, 0]), PAGE_UNIT)  # the second page, of one
    target.cpu()


if __name__ == "__main__":
    sys.exit(overrun() if sys.argv[1] == "overrun" else report(sys.argv[2:]))
