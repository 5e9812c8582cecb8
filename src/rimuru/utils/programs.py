"""Starts a module in a new interpreter. Unlike `multiprocessing`, that never runs the user's script again."""

import os
import subprocess
import sys
from typing import Any

from rimuru.utils.children import sheltering


def start_program(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    """It finds the modules that this process does, and draws no progress bars. `options` are `Popen`'s."""
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TQDM_DISABLE": "1",
    }
    with sheltering():
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)], env=variables, **options
        )
