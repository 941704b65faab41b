"""Imports point one way, and only `_compat` and `_patches` know torch's private names."""

import ast
import functools
import graphlib
import importlib.util
import inspect
import itertools
import pkgutil
import re
from pathlib import Path

import pytest

import psrt

PACKAGE = Path(__file__).parents[2] / "psrt"
COMPAT, PATCHES = PACKAGE / "torch/_compat.py", PACKAGE / "torch/_patches"
BASE = {"_exec", "_native", "config", "errors", "foreign_launchers", "log", "service_process", "tables"}
SERVICES = {"compression", "consensus", "observe", "protocol", "sync", "transport"}
# What each may import, besides itself and the base.
ALLOWED = {
    **dict.fromkeys([*BASE, "__init__", "compression", "protocol"], frozenset()),
    "codecs": {"compression"},
    "service_process": {"transport"},
    "consensus": {"protocol"},
    "sync": {"protocol"},
    "transport": {"consensus", "protocol"},
    "observe": {"protocol", "transport"},
    "objects": SERVICES,
    "scheduler": SERVICES,
    "server": SERVICES | {"scheduler"},  # it may take over
    "worker": SERVICES | {"scheduler"},  # a job on one machine runs its scheduler on a thread
    "cuda": SERVICES | {"worker"},
    "planner": {"compression", "protocol", "sync"},
    "torch": SERVICES | {"worker", "cuda", "planner"},
}
ALLOWED["bench"] = ALLOWED["demo"] = ALLOWED["integrations"] = ALLOWED["torch"] | {"torch"}
ALLOWED["launch"] = ALLOWED["__main__"] = {*ALLOWED, "launch"}
IMPURE = {"torch", "time", "datetime", "threading", "_thread", "queue", "concurrent", "multiprocessing", "asyncio"}
IMPURE |= {"socket", "select", "selectors", "ssl", "zmq"}
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


@functools.cache
def import_statements(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def imported(tree, package=None):
    for node in import_statements(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def lineage(module):
    return itertools.accumulate(module.split("."), lambda parent, child: f"{parent}.{child}")


def import_cycle(trees):
    """The members of one, among files or among the children of any package. `trees` are by relative path."""
    modules = {path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in trees}
    files, siblings = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for module, path in modules.items():
        for name in imported(trees[path], package=path.rpartition("/")[0].replace("/", ".")):
            target = name if name in modules else name.rpartition(".")[0]
            if target in modules and target != module:
                files.add(module, target)
                pairs = zip(lineage(module), lineage(target), strict=False)
                if parting := next((pair for pair in pairs if pair[0] != pair[1]), None):
                    siblings.add(*parting)
    try:
        files.prepare(), siblings.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_of_torch(tree):
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    paths = (re.sub(r"\(.*\)", "", name).split(".") for name in (*imported(tree), *attributes))
    return {".".join(path) for path in paths if path[0] in ("torch", "dist") and any(map(is_private, path))}


def test_imports_point_one_way():
    for path, tree in SOURCES.items():
        home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(tree) if name.startswith("psrt.")} - set(psrt.__all__)
        assert used <= {home, *BASE, *ALLOWED[home]}, path


def test_no_files_or_packages_import_each_other_in_a_circle():
    assert import_cycle({path.relative_to(PACKAGE.parent).as_posix(): tree for path, tree in SOURCES.items()}) == set()


@pytest.mark.parametrize(
    ("files", "cycle"),
    [
        ({"p/a.py": "import p.b, p.c", "p/b.py": "from p.c import f", "p/c.py": "import os"}, ""),
        ({"p/a.py": "import p.b", "p/b.py": "from p import c", "p/c.py": "from p.a import f"}, "p.a p.b p.c"),
        ({"p/a.py": "import p.b", "p/b.py": "def f():\n import p.a"}, "p.a p.b"),
        ({"p/a.py": "import p.b", "p/b.py": "if TYPE_CHECKING:\n from p.a import A"}, "p.a p.b"),
        ({"p/a.py": "from . import b", "p/b.py": "from .a import f"}, "p.a p.b"),
        ({"p/__init__.py": "from p.a import f", "p/a.py": "from p import g"}, "p p.a"),
        (
            {"p/q/x/a.py": "import p.q.y.b", "p/q/y/b.py": "", "p/q/y/c.py": "import p.q.x.d", "p/q/x/d.py": ""},
            "p.q.x p.q.y",
        ),
        ({"p/a.py": "import p.x.b", "p/x/b.py": "", "p/x/c.py": "import p.a"}, "p.a p.x"),
    ],
    ids=["none", "files", "in a function", "for types", "relative", "a package's own", "packages", "file and package"],
)
def test_a_circle_is_found(files, cycle):
    assert import_cycle({path: ast.parse(text) for path, text in files.items()}) == set(cycle.split())


@pytest.mark.parametrize("package", ["sync", "consensus"])
def test_state_machines_import_no_torch_clocks_locks_or_sockets(package):
    trees = [tree for path, tree in SOURCES.items() if path.parent == PACKAGE / package]
    used = {name.split(".")[0] for tree in trees for name in imported(tree)}
    assert "psrt" in used and used & IMPURE == set()


def test_only_compat_and_the_patches_call_torchs_private_api():
    found = {path: names for path, tree in SOURCES.items() if (names := private_names_of_torch(tree))}
    assert found.pop(COMPAT)
    assert {path: names for path, names in found.items() if path.parent != PATCHES} == {}


@pytest.mark.slow
def test_only_one_module_overrides_torchs_private_methods():
    package, overriders = importlib.import_module("psrt.torch"), set()
    for found in pkgutil.walk_packages(package.__path__, "psrt.torch."):
        for _, kind in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            bases = [base for base in kind.__mro__ if base.__module__.startswith("torch")]
            names = [name for name in vars(kind) if is_private(name) and inspect.isfunction(vars(kind)[name])]
            if kind.__module__ == found.name and any(hasattr(base, name) for base in bases for name in names):
                overriders.add(found.name)
    assert overriders == {"psrt.torch._compat"}
