"""put, get, reduce and delete."""

import collections
import contextlib
import dataclasses
import math
import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from psrt import config
from psrt.compression.combining import combine, reducible
from psrt.errors import (
    ObjectLimitError,
    ObjectLostError,
    PeerLostError,
    PeerTimeoutError,
    PsrtError,
    SetupError,
    TensorMismatchError,
)
from psrt.log import logger
from psrt.objects._connections import Connections, Errand, VanishedError
from psrt.objects._values import flatten, restore
from psrt.protocol.object_messages import (
    MAX_NAME_LENGTH,
    PIECE_BYTES,
    Claim,
    Commit,
    Delete,
    Drop,
    Find,
    Holder,
    Read,
    Stored,
    Write,
)
from psrt.transport.addresses import host_port
from psrt.transport.bulk import NO_PAYLOAD, new_buffer

_NAMES_SHOWN = 5


class Reduced(NamedTuple):
    value: Any
    names: list[str]  # the objects in it, in the order in which they became ready


def _checked(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an object's name must be a string, not {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"an object's name has at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    name.encode()  # the wire would change a lone surrogate
    return str.__str__(name)


def _pieces(size: int, holders: Sequence[Holder]) -> Iterator[tuple[int, Holder, slice]]:
    for piece, start in enumerate(range(0, size, PIECE_BYTES)):
        yield piece, holders[piece % len(holders)], slice(start, min(start + PIECE_BYTES, size))


class Client:
    """Any process may open one, and it takes no rank. Threads may share it, and pickling it keeps only the address."""

    def __init__(self, address: str | None = None) -> None:
        """`address` is the scheduler's "host:port"; by default, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT."""
        settings = config.parse(os.environ)
        if address is not None:
            host, _, port = str(address).strip().rpartition(":")
            try:
                named = config.parse({"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": port})
            except SetupError:
                named = config.Config()
            settings = dataclasses.replace(
                settings, scheduler_host=named.scheduler_host, scheduler_port=named.scheduler_port
            )
        if not (settings.scheduler_host and settings.scheduler_port):
            raise SetupError(
                "a Client needs the scheduler's address as 'host:port', or DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"
                + ("" if address is None else f", but got {address!r}")
            )
        self._settings, self._local = settings, threading.local()

    @property
    def address(self) -> str:
        return host_port(self._settings.scheduler_host, self._settings.scheduler_port)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.address,)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends this thread's connections; the next call makes new ones. The objects stay."""
        if connections := vars(self._local).pop("connections", None):
            connections.close()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Connections]:
        connections = getattr(self._local, "connections", None)
        if connections is None or not connections.usable:
            self.close()
            connections = self._local.connections = Connections(self._settings)
        try:
            yield connections
        except BaseException as error:
            if not isinstance(error, PsrtError):  # so that the scheduler forgets an interrupted put
                self.close()
            raise

    def put(self, name: str, value: Any, replicate: bool = True) -> None:
        """Stores bytes, a NumPy array or a torch tensor. Others can start to get it before this returns."""
        name, (form, memory) = _checked(name), flatten(value)
        with self._connected() as connections:
            while True:
                (stored,) = connections.ask(Claim(0, name, form))
                searches = connections.searches
                try:
                    return self._write(connections, stored, memory, replicate)
                except ObjectLostError:  # a server died meanwhile
                    continue
                except PeerLostError:
                    # The scheduler drops the unfinished object of a writer that it has lost contact with.
                    if searches == connections.searches or not connections.usable:
                        raise

    def _write(self, connections: Connections, stored: Stored, memory: memoryview, replicate: bool) -> None:
        name = stored.name
        try:
            self._write_to(connections, stored, stored.holders, memory)
            connections.ask(Commit(0, name, stored.key))
        except VanishedError:
            connections.ask(Find(0, (name,), 1, False, False))  # raises if a server was the cause
            raise PeerLostError(f"object {name!r} was deleted while it was being put") from None
        except PeerLostError:
            raise
        except PsrtError as error:
            with contextlib.suppress(PsrtError):
                self._delete(connections, name, stored.key)
            raise type(error)(f"cannot put {name!r}: {error}") from None
        if replicate and stored.copies:
            self._copy(connections, stored, memory)

    def _copy(self, connections: Connections, stored: Stored, memory: memoryview) -> None:
        """Afterwards, so that no reader waits for it. By then someone may have deleted the object."""
        try:
            self._write_to(connections, stored, stored.copies, memory)
            connections.ask(Commit(0, stored.name, stored.key, is_copied=True))
        except ObjectLostError:
            raise
        except ObjectLimitError as error:
            logger.warning("object %r has no second copy: %s", stored.name, error)
        except (VanishedError, PeerLostError):
            connections.ask(Find(0, (stored.name,), 1, False, False))  # raises if a server took the original along

    def _write_to(
        self, connections: Connections, stored: Stored, holders: Sequence[Holder], memory: memoryview
    ) -> None:
        shares = collections.Counter[Holder]()
        for _, holder, span in _pieces(stored.form.size, holders):
            shares[holder] += span.stop - span.start
        writes = (
            Errand(holder, Write(0, holder.key_of(stored.key), piece, shares[holder]), memory[span])
            for piece, holder, span in _pieces(stored.form.size, holders)
        )
        connections.run(writes, self._watch(connections, [stored]))

    def get(self, name: str, timeout: float | None = None) -> Any:
        """Waits for the object, for `timeout` seconds or `PSRT_TIMEOUT`, and returns it as the type that was put."""
        return self._fetch((_checked(name),), 1, None, timeout).value

    def reduce(
        self, names: Iterable[str], op: str = "sum", k: int | None = None, timeout: float | None = None
    ) -> Reduced:
        """The elementwise sum, min or max of the first `k` of these objects to be ready; by default, of all."""
        if isinstance(names, str):
            raise TypeError(f"reduce needs a list of names, not the one string {names!r}")
        names = tuple(map(_checked, names))
        if len(set(names)) < len(names):
            raise ValueError(f"{collections.Counter(names).most_common(1)[0][0]!r} is named twice")
        k = len(names) if k is None else operator.index(k)
        if not 1 <= k <= len(names):
            raise ValueError(f"cannot reduce {k} of {len(names)} objects")
        reducible("uint8", op := str(op).lower())
        return self._fetch(names, k, op, timeout)

    def delete(self, name: str) -> bool:
        """Frees the object's memory and its name. False if there was none."""
        with self._connected() as connections:
            return self._delete(connections, _checked(name), None)

    def _delete(self, connections: Connections, name: str, key: int | None) -> bool:
        deleted = connections.ask(Delete(0, name, key))
        # The scheduler tells the servers too. This makes sure that the next put finds the room.
        drops = (
            Errand(holder, Drop(0, stored.key), NO_PAYLOAD)
            for stored in deleted
            for holder in {*stored.holders, *stored.copies}
            if holder.server >= 0
        )
        connections.run(drops, on_silence=lambda: False)
        return bool(deleted)

    def _fetch(self, names: tuple[str, ...], k: int, op: str | None, timeout: float | None) -> Reduced:
        seconds = self._settings.timeout if timeout is None else float(timeout)
        if math.isnan(seconds) or seconds < 0:
            raise ValueError(f"timeout is {timeout!r}, but must be a number of seconds from 0")
        deadline = time.monotonic() + seconds
        with self._connected() as connections:
            while True:
                found = connections.find(Find(0, names, k, op is not None, True), deadline)
                if len(found) < k:
                    missing = sorted(set(names) - {stored.name for stored in found})
                    shown = ", ".join(map(repr, missing[:_NAMES_SHOWN])) + ", ..." * (len(missing) > _NAMES_SHOWN)
                    some = f"{k - len(found)} of " * (k < len(names))
                    raise PeerTimeoutError(f"gave up after {seconds:g} s of waiting for {some}{shown} to be put")
                with contextlib.suppress(VanishedError):  # someone may put it again
                    in_given_order = sorted(found, key=lambda stored: names.index(stored.name))
                    memory = self._read(connections, in_given_order, op or "", deadline)
                    return Reduced(restore(in_given_order[0].form, memory), [stored.name for stored in found])

    def _read(self, connections: Connections, objects: Sequence[Stored], op: str, deadline: float) -> memoryview:
        first = objects[0]
        for other in objects:
            if other.form[1:] != first.form[1:]:
                forms = (f"{s.name!r} is {s.form.dtype} with shape {list(s.form.shape)}" for s in (first, other))
                raise TensorMismatchError(f"cannot reduce: {', but '.join(forms)}")
        if op:
            reducible(first.form.dtype, op)
        # Objects from before and after a server joined lie on different servers.
        groups: dict[tuple[Holder, ...], list[Stored]] = {}
        for stored in objects:
            groups.setdefault(stored.holders, []).append(stored)
        results = [new_buffer(first.form.size) for _ in groups]
        reads = (
            Errand(
                holder,
                Read(0, tuple(holder.key_of(s.key) for s in group), piece, op, first.form.dtype),
                NO_PAYLOAD,
                result[span],
            )
            for group, result in zip(groups.values(), results, strict=True)
            for piece, holder, span in _pieces(first.form.size, group[0].holders)
        )
        connections.run(reads, self._watch(connections, objects, deadline))
        return combine(first.form.dtype, op, results) if len(results) > 1 and first.form.size else results[0]

    def _watch(
        self, connections: Connections, objects: Sequence[Stored], deadline: float = math.inf
    ) -> Callable[[], bool]:
        """When servers are silent, the scheduler knows whether they are dead."""

        def worth_waiting() -> bool:
            names = tuple(stored.name for stored in objects)
            now = connections.ask(Find(0, names, len(names), False, False))
            if {(s.key, s.holders, s.copies) for s in now} != {(s.key, s.holders, s.copies) for s in objects}:
                raise VanishedError
            if time.monotonic() >= deadline and not all(stored.whole for stored in now):
                raise PeerTimeoutError(f"gave up waiting for {names[0]!r}, which is still being put")
            return True

        return worth_waiting
