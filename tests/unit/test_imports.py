"""Imports point one way, and one module knows torch's private names."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import psrt

PACKAGE = Path(__file__).parents[2] / "psrt"
COMPAT = PACKAGE / "torch/_compat.py"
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
    "planner": SERVICES | {"worker"},
    "torch": SERVICES | {"worker", "cuda", "planner"},
}
ALLOWED["bench"] = ALLOWED["demo"] = ALLOWED["integrations"] = ALLOWED["torch"] | {"torch"}
ALLOWED["launch"] = ALLOWED["__main__"] = {*ALLOWED, "launch"}
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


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


def test_only_one_module_calls_torchs_private_api():
    found = {path: names for path, tree in SOURCES.items() if (names := private_names_of_torch(tree))}
    assert found.pop(COMPAT) and not found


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
