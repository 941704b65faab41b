"""Codec state as a dictionary that `torch.load(weights_only=True)` reads. docs/checkpoints.md has the format."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from psrt.compression.arrays import Floats
from psrt.compression.codec import MOMENTUM, RESIDUAL, WARM_START
from psrt.compression.rules import Rules
from psrt.compression.spec import parse_spec
from psrt.compression.state import Snapshot
from psrt.errors import PeerLostError, SetupError
from psrt.log import logger
from psrt.protocol.messages import StatePart, TensorSpec
from psrt.torch._c10d import shares
from psrt.torch._replica import residuals
from psrt.torch._replica.choice import rules_by_name
from psrt.torch._replica.table import Table
from psrt.worker.operation import Operation
from psrt.worker.state_export import Collection

FORMAT, VERSION = "psrt compression state", 2
_SERVER_RESIDUAL = "server_residual"


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield repr(key).encode()
            yield from _pieces(value[key])
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    else:
        yield repr(list(value) if isinstance(value, tuple) else value).encode()


def _checksum(state: Mapping[str, Any]) -> int:
    total = 0
    for piece in _pieces({key: value for key, value in state.items() if key != "checksum"}):
        total = zlib.crc32(piece, total)
    return total


def _holders(per_rank: bool, machines: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The ranks whose shares make up each row of a residual or momentum."""
    return [(rank,) for ranks in machines for rank in ranks] if per_rank else machines


def save(table: Table, own_machine_only: bool = False, with_gathered: bool = True) -> dict[str, Any]:
    """With `own_machine_only`: what a newcomer starts from, which is this machine's momentum, but no residuals."""
    engine, machines = table.engine, shares.machines_of(table.group)
    machines = [ranks for ranks in machines if engine.rank in ranks or not own_machine_only]
    collection, entries = Collection(engine.states, engine.rank), {}
    fetches: list[Operation] = []
    for parameter in table.names:
        tensor, snapshot = table.tensor(parameter), table.snapshot(parameter)
        step = table.kept_steps[tensor.name]
        length = math.prod(tensor.shape)
        per_rank = parse_spec(tensor.codec).per_rank
        arrays = {WARM_START: snapshot.arrays[WARM_START].copy()} if WARM_START in snapshot.arrays else {}
        for slot in (MOMENTUM,) if own_machine_only else (RESIDUAL, MOMENTUM):
            if slot in snapshot.arrays:
                holders = _holders(per_rank, machines)
                arrays[slot] = np.zeros((len(holders), length), np.float32)
                for row, ranks in zip(arrays[slot], holders, strict=True):
                    for rank in ranks:
                        share = shares.own_elements(table.group, tensor, rank)
                        collection.add(rank, StatePart(tensor.name, step, slot, share.start, share.stop), row[share])
        if step and residuals.on_servers(table, tensor) and not own_machine_only:
            arrays[_SERVER_RESIDUAL] = np.empty(length, np.float32)
            fetches.append(residuals.fetch(tensor, step, (engine.rank,), arrays[_SERVER_RESIDUAL]))
        entries[table.own_name(parameter)] = {
            "shape": list(parameter.shape),
            "sent_as": [tensor.dtype, *tensor.shape],
            "codec": table.codec_of(parameter).spec,
            "per_rank": per_rank,
            "step": step,
            "scale": snapshot.scale,
            **{slot: torch.from_numpy(array) for slot, array in arrays.items()},
        }
    for request in collection.requests():
        engine.tell_scheduler(request)
    if collection.operations or fetches:  # a codec without state needs no running job
        engine.submit(collection.operations)
        residuals.run(table, fetches)
    for operation in collection.operations:
        try:
            operation.wait()
        except PeerLostError:  # a rank that has died took its state with it
            if engine.failed:
                raise
    state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "compression": table.choice.rules.text}
    state |= {"local_sizes": [len(ranks) for ranks in machines], "tensors": entries}
    if table.shard:
        state["shard"] = table.shard
    if table.gathered and with_gathered:
        state["gathered"] = table.gathered.state_dict()
    return {**state, "checksum": _checksum(state)}


def check_whole(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise SetupError("this is not what compression_state_dict() returned")
    if state.get("version") not in (1, VERSION):
        raise SetupError(f"the compression state has version {state.get('version')!r}; this psrt reads up to {VERSION}")
    try:
        intact = _checksum(state) == state["checksum"]
    except (KeyError, TypeError, RuntimeError):
        intact = False
    if not intact:
        raise SetupError("the compression state is damaged: its checksum does not match")


def current_form(table: Table, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Raises if the state is not whole."""
    check_whole(state)
    if state["version"] == VERSION:
        return state
    tensors, former, sizes = {}, table.former_names(), torch.tensor(state["local_sizes"], device="cpu")
    for name, entry in state["tensors"].items():
        entry = tensors[former.get(name, name)] = {**entry, "scale": entry["units"][1]}
        if state.get("op") == "sum":  # FirstK's rounds were sums, which it divided by all ranks at most
            divisors = {RESIDUAL: 1 if entry["per_rank"] else sizes[:, None], _SERVER_RESIDUAL: sizes.sum()}
            entry |= {slot: entry[slot].cpu() / divisor for slot, divisor in divisors.items() if slot in entry}
    return {**state, "tensors": tensors}


def codecs_in(table: Table, state: Mapping[str, Any]) -> Rules:
    return rules_by_name({name: entry["codec"] for name, entry in current_form(table, state)["tensors"].items()})


def _check(table: Table, state: Mapping[str, Any]) -> None:
    if state.get("shard", "") != table.shard:
        of_state, of_rank = (shard or "the whole model" for shard in (state.get("shard"), table.shard))
        raise SetupError(f"the compression state is of {of_state}, but this rank holds {of_rank}")
    saved, own = state["tensors"], {table.own_name(parameter): parameter for parameter in table.names}
    for name in sorted(set(saved) ^ set(own)):
        raise SetupError(f"the compression state {'lacks' if name in own else 'has an unknown tensor,'} {name!r}")
    for name, parameter in own.items():
        entry, spec = saved[name], table.codec_of(parameter).spec
        if list(entry["shape"]) != list(parameter.shape):
            raise SetupError(
                f"{name!r} has shape {list(parameter.shape)}, but {entry['shape']} in the compression state"
            )
        order = list(table.tensor(parameter).shape)
        if entry["sent_as"][1:] != order and {RESIDUAL, MOMENTUM} & set(entry) and not table.choice.compressor:
            raise SetupError(f"{name!r} lies in memory as {order}, but its state as {entry['sent_as'][1:]}")
        if not parse_spec(spec).takes_state_of(parse_spec(entry["codec"])):
            raise SetupError(
                f"{name!r} is compressed with {spec}, but its state is of {entry['codec']}: "
                f"call set_compression({state['compression']!r}) before loading"
            )


def _own_row(table: Table, tensor: TensorSpec, rows: Floats, per_rank: bool, local_sizes: list[int]) -> Floats:
    machines = shares.machines_of(table.group)
    if local_sizes == [len(ranks) for ranks in machines] and per_rank == parse_spec(tensor.codec).per_rank:
        holders = _holders(per_rank, machines)
        return np.array(rows[next(i for i, ranks in enumerate(holders) if table.engine.rank in ranks)])
    return np.asarray(np.average(rows, 0, None if per_rank else local_sizes), np.float32)


def load(table: Table, state: Mapping[str, Any]) -> None:
    _check(table, state := current_form(table, state))
    engine, stores, owed = table.engine, [], False
    table.lineages.update(table.names.keys())
    for parameter in table.names:
        entry = state["tensors"][table.own_name(parameter)]
        table.sent_as[parameter] = entry["sent_as"][0], tuple(entry["sent_as"][1:])
        tensor, step, scale = table.tensor(parameter), entry["step"], entry["scale"]
        arrays = {slot: value.cpu().numpy().copy() for slot, value in entry.items() if isinstance(value, torch.Tensor)}
        if arrays:
            table.expect_state()
        for slot in {RESIDUAL, MOMENTUM} & set(arrays):
            arrays[slot] = _own_row(table, tensor, arrays[slot], entry["per_rank"], list(state["local_sizes"]))
            owed = True
        if (of_servers := arrays.pop(_SERVER_RESIDUAL, None)) is not None:
            if not residuals.on_servers(table, tensor):
                arrays[RESIDUAL] = of_servers + arrays.get(RESIDUAL, np.float32(0))
            elif table.group.position == 0:
                stores.append(residuals.store(tensor, step, engine.rank, of_servers, scale))
        table.kept_steps[tensor.name] = step
        engine.states.replace(tensor.name, step, Snapshot.of(arrays, scale))
    residuals.run(table, stores)
    if table.gathered:
        table.gathered.load_state_dict(state.get("gathered", {}))
    if any(_SERVER_RESIDUAL in entry for entry in state["tensors"].values()):
        # A server takes up its residual at a round's first push, so none may come before that is in place.
        table.group.vote(f"{table.prefix}/(servers have their state)", [0]).wait()
    local_sizes = [len(ranks) for ranks in shares.machines_of(table.group)]
    if owed and local_sizes != list(state["local_sizes"]) and table.group.position == 0:
        logger.warning(
            "%s: the compression state is of machines with %s ranks, and this job's have %s; every machine starts "
            "from the mean of the saved residuals and momenta, so nothing that was owed is lost",
            table.prefix,
            list(state["local_sizes"]),
            local_sizes,
        )


def restore(table: Table, state: Mapping[str, Any]) -> None:
    """With `auto`, the saved run's plan holds until this one has made its own."""
    before = table.choice
    try:
        if before.goal:
            table.use(before._replace(rules=codecs_in(table, state)))
        load(table, state)
    except SetupError:
        table.use(before)
        raise
