"""Imports point down the list of packages only, and those that hold no tensors need no torch."""

import ast
import subprocess
import sys
from pathlib import Path

import rimuru

ROOT = Path(rimuru.__file__).parent
ORDER = [
    "cli",
    "bench",
    "plan",
    "server",
    "engine",
    "text",
    "checkpoint",
    "models",
    "layers",
    "experts",
    "pool",
    "kernels",
    "scheduler",
    "memory",
]


def rank(name):
    """Top-level modules lie below every package."""
    return ORDER.index(name) if name in ORDER else len(ORDER)


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)
    entry_points = {ROOT / "__init__.py", ROOT / "__main__.py"}
    upward = [
        (path.relative_to(ROOT), name)
        for path in set(ROOT.rglob("*.py")) - entry_points
        for name in imported_names(path)
        if name.startswith("rimuru.") and rank(name.split(".")[1]) < rank(path.relative_to(ROOT).parts[0])
    ]
    assert upward == []


def test_scheduler_memory_server_and_planner_import_no_torch():
    modules = [
        f"rimuru.{path.parent.name}.{path.stem}"
        for name in ("scheduler", "memory", "server", "plan")
        for path in (ROOT / name).glob("[a-z]*.py")
    ]
    program = f"import sys; sys.modules['torch'] = None; import {', '.join(modules)}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
