"""Versioned JSON files, to and from dataclasses."""

import dataclasses
import difflib
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from psrt.errors import SetupError

VERSIONS = {"plan": 1, "profile": 2}  # later ones have only added optional keys
_Record = TypeVar("_Record")
_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


def read_json(path: str, kind: str) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise SetupError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the {kind} {path} is not valid JSON: {error}") from None


def from_document(document: Any, record: type[_Record], kind: str, source: str) -> _Record:
    stated = document.get("format") if isinstance(document, dict) else None
    if stated != f"psrt-{kind}":
        other = f"a {stated.removeprefix('psrt-')}" if stated in ("psrt-plan", "psrt-profile") else "something else"
        raise SetupError(f'{source} holds {other}, not a {kind}, whose "format" is "psrt-{kind}"')
    if (version := document.get("version")) not in range(1, VERSIONS[kind] + 1):
        known = " or ".join(map(str, range(1, VERSIONS[kind] + 1)))
        raise SetupError(f"{source} is a {kind} of version {version!r}, and this psrt reads the number {known}")
    try:
        fields = {key: value for key, value in document.items() if key not in ("format", "version")}
        return typing.cast(_Record, _convert(fields, record, ""))
    except ValueError as error:
        raise SetupError(f"{source}: {error}") from None


def _expect(value: Any, kind: type, place: str) -> Any:
    if kind in (int, float) and type(value) in (int, float) and abs(value) < 1e30 and kind(value) == value:
        value = kind(value)
    out_of_range = isinstance(value, int | float) and not 0 <= value < 1e30
    if out_of_range or type(value) is not kind:
        limit = " from 0 up" if kind in (int, float) else ""
        raise ValueError(f"{place} is {json.dumps(value)[:60]}, but must be {_NOUNS[kind]}{limit}")
    return value


def _convert(value: Any, kind: Any, place: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _convert(value, arguments[0], place)
    if origin is tuple:
        items = enumerate(_expect(value, list, place))
        return tuple(_convert(item, arguments[0], f"{place}[{index}]") for index, item in items)
    if origin is dict:
        entries = _expect(value, dict, place).items()
        return {key: _convert(item, arguments[1], f"{place}[{key!r}]") for key, item in entries}
    if not dataclasses.is_dataclass(kind):
        return _expect(value, kind, place)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if isinstance(name := _expect(value, dict, place).get("name"), str):
        place = f"{place} ({name})"
    prefix = f"{place}: " if place else ""
    for key in [key for key in value if key not in fields]:
        likely = difflib.get_close_matches(key.strip().lower(), fields, 1)
        hint = f"did you mean {likely[0]!r}?" if likely else f"the keys are {', '.join(fields)}"
        raise ValueError(f"{prefix}{key!r} is unknown; {hint}")
    for field in fields.values():
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name!r} is missing")
    given = {key: _convert(item, fields[key].type, f"{prefix}{key}") for key, item in value.items()}
    try:
        return typing.cast(Any, kind)(**given)
    except (ValueError, SetupError) as error:
        raise ValueError(f"{prefix}{error}") from None


def require_positive(record: object, *names: str) -> None:
    for name in names:
        if not 0 < getattr(record, name) < math.inf:
            raise ValueError(f"{name} is {getattr(record, name)}, but must be above 0")


def to_text(record: Any, kind: str) -> str:
    """A tensor to a line, so that the file reads and compares well."""
    lines = []
    for key, value in {"format": f"psrt-{kind}", "version": VERSIONS[kind], **dataclasses.asdict(record)}.items():
        text = json.dumps(value)
        if key == "tensors":
            text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write(record: Any, kind: str, path: str | os.PathLike[str]) -> None:
    """All or nothing, even if every rank writes the same file."""
    target = Path(path).expanduser()
    draft = target.parent / f".{target.name}.{os.urandom(4).hex()}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_text(to_text(record, kind))
            return
        try:
            draft.write_text(to_text(record, kind))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write the {kind} {path}: {error.strerror}") from None
