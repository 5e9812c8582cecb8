"""Imports point down the list of packages only, and those that hold no tensors need no torch."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import rimuru

ROOT = Path(rimuru.__file__).parent
ORDER = [
    "cli",
    "doctor",
    "bench",
    "plan",
    "server",
    "llm",
    "engine",
    "distributed",
    "text",
    "checkpoint",
    "models",
    "layers",
    "experts",
    "pool",
    "kernels",
    "scheduler",
    "blocks",
    "quant",
    "memory",
    "utils",
]


def rank(name):
    """Of a name in `rimuru`. Top-level modules lie at the bottom, beside `utils`."""
    name = name.lower()
    return ORDER.index(name if name in ORDER else "utils")


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path, source):
    """`path` is within `rimuru`."""
    names = imported_names(source, ".".join(("rimuru", *path.parent.parts)))
    own = rank(path.parts[0])
    return [name for name in names if name.startswith("rimuru.") and rank(name.split(".")[1]) < own]


def sources(*patterns):
    """Without the entry points, which lie above every package."""
    paths = {path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern)}
    return sorted(paths - {Path("__init__.py"), Path("__main__.py")})


def test_imports_point_down():
    paths = sources("**/*.py")
    assert {path.parts[0] for path in paths if len(path.parts) > 1} == set(ORDER)
    assert [(path, name) for path in paths for name in upward_imports(path, (ROOT / path).read_text())] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("pool/storage.py", "import rimuru.engine.runner.runner"),
        ("pool/storage.py", "from rimuru import engine"),
        ("pool/storage.py", "from rimuru import LLM"),
        ("pool/storage.py", "from ..engine import runner"),
        ("engine/ranks/orders.py", "from ... import server"),
        ("scheduler/policy/costs.py", "def late():\n    from rimuru.plan.speed import Speeds"),
        ("config.py", "from .memory import geometry"),
    ],
)
def test_an_upward_import_is_found_however_it_is_spelt(path, source):
    assert upward_imports(Path(path), source)


def test_no_modules_import_each_other():
    """Late imports count too."""
    paths = {".".join(("rimuru", *path.with_suffix("").parts)): path for path in sources("**/[a-z]*.py")}
    graph = {}
    for module, path in paths.items():
        names = set(imported_names((ROOT / path).read_text(), module.rpartition(".")[0]))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & paths.keys()
    assert set(TopologicalSorter(graph).static_order()) == paths.keys()


def test_no_two_classes_share_a_name():
    trees = [ast.parse((ROOT / path).read_text()) for path in sources("**/*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_architecture_page_lists_the_same_order():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    table = page.partition("## Packages")[2].partition("\n## ")[0]
    assert re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", table))) == ORDER


def test_what_holds_no_tensors_imports_no_torch():
    packages = "cli", "plan", "server", "text", "scheduler", "blocks", "quant", "memory"
    paths = sources("*.py", *(f"{name}/**/[a-z]*.py" for name in packages))
    modules = [".".join(("rimuru", *path.with_suffix("").parts)) for path in paths]
    program = f"import sys; sys.modules['torch'] = None; import {', '.join(modules)}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
