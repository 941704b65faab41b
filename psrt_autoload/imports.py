"""Acting on a module when the script imports it, so that psrt changes no script's order of imports."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], object]


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            for callback in self.callbacks.pop(module.__name__, ()):
                callback(module)

        spec.loader.exec_module = execute_and_call
        found: ModuleSpec = spec
        return found


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> None:
    """At once, if it has been."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.callbacks.setdefault(name, []).append(callback)
