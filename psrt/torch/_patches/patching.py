"""Replacing a function of torch's, with a check that it is still the one that psrt knows."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from psrt.errors import SetupError

_FITS = "2.7 to 2.14"

Original = Callable[..., Any]
_Installer = TypeVar("_Installer", bound=Callable[..., None])

undoers: list[Callable[[], object]] = []


def changed(owner: Any, what: str) -> SetupError:
    return SetupError(
        f"psrt needs {owner.__name__}.{what}, which torch {torch.__version__} has changed: "
        f"upgrade psrt, or use torch {_FITS}"
    )


def require(owner: Any, name: str, parameters: str = "") -> Original:
    """`parameters` are those that the function must start with."""
    found, expected = getattr(owner, name, None), parameters.split()
    if not callable(found) or (expected and list(inspect.signature(found).parameters)[: len(expected)] != expected):
        raise changed(owner, f"{name}({', '.join(expected)})")
    return cast(Original, found)


def around(owner: Any, name: str, parameters: str = "") -> Callable[[Original], None]:
    """The decorated function runs in its place, and gets it as a first argument."""

    def replace(wrapper: Original) -> None:
        original = require(owner, name, parameters)
        stored = vars(owner).get(name, original)  # a native method may lose its binding in `getattr`
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
        undoers.append(lambda: setattr(owner, name, stored))

    return replace


def before(owner: Any, name: str, parameters: str, callback: Callable[[Any], object]) -> None:
    """`callback` gets the first argument."""

    @around(owner, name, parameters)
    def announced(original: Original, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback(first)
        return original(first, *args, **kwargs)


def after(owner: Any, name: str, parameters: str, callback: Callable[[Any], object]) -> None:
    """`callback` gets the first argument."""

    @around(owner, name, parameters)
    def followed(original: Original, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(first, *args, **kwargs)
        callback(first)
        return result


def once(install: _Installer) -> _Installer:
    cached = functools.cache(install)
    _installers.append(cached)
    return cast(_Installer, cached)


_installers: list[Any] = []


def undo_all() -> None:
    while undoers:
        undoers.pop()()
    for installer in _installers:
        installer.cache_clear()
