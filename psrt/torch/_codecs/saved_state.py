"""Codec state as a dictionary that `torch.load(weights_only=True)` reads. docs/compression.md has the format."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from psrt.compression.arrays import Floats
from psrt.compression.codec import MOMENTUM, RESIDUAL, WARM_START
from psrt.compression.spec import parse_spec
from psrt.compression.state import Snapshot
from psrt.errors import PeerLostError, SetupError
from psrt.log import logger
from psrt.protocol.messages import StatePart, TensorSpec
from psrt.torch._codecs import residuals, shares
from psrt.torch._codecs.choice import rules_by_name
from psrt.torch._gradients.gradients import Gradients
from psrt.worker.operation import Operation
from psrt.worker.state_export import Collection

FORMAT, VERSION = "psrt compression state", 1
_SERVER_RESIDUAL = "server_residual"
_NO_RATE = -1.0  # the format has a place for a learning rate, which residuals do not follow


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


def save(gradients: Gradients, own_machine_only: bool = False) -> dict[str, Any]:
    """With `own_machine_only`: what a newcomer starts from, which is this machine's momentum and no debts."""
    engine, machines = gradients.group.engine, shares.machines_of(gradients.group)
    machines = [ranks for ranks in machines if engine.rank in ranks or not own_machine_only]
    collection, entries = Collection(engine.states, engine.rank), {}
    fetches: list[Operation] = []
    for parameter in gradients.names:
        tensor, snapshot = gradients.tensor(parameter), gradients.snapshot(parameter)
        step, length, per_rank = (
            gradients.kept_steps[tensor.name],
            math.prod(tensor.shape),
            parse_spec(tensor.codec).per_rank,
        )
        arrays = {WARM_START: snapshot.arrays[WARM_START].copy()} if WARM_START in snapshot.arrays else {}
        for slot in (MOMENTUM,) if own_machine_only else (RESIDUAL, MOMENTUM):
            if slot in snapshot.arrays:
                holders = _holders(per_rank, machines)
                arrays[slot] = np.zeros((len(holders), length), np.float32)
                for row, ranks in zip(arrays[slot], holders, strict=True):
                    for rank in ranks:
                        share = shares.own_elements(gradients.group, tensor, rank)
                        collection.add(rank, StatePart(tensor.name, step, slot, share.start, share.stop), row[share])
        if step and residuals.on_servers(gradients, tensor) and not own_machine_only:
            arrays[_SERVER_RESIDUAL] = np.empty(length, np.float32)
            fetches.append(residuals.fetch(tensor, step, (engine.rank,), arrays[_SERVER_RESIDUAL]))
        entries[gradients.own_name(parameter)] = {
            "shape": list(parameter.shape),
            "sent_as": [tensor.dtype, *tensor.shape],
            "codec": gradients.codec_of(parameter).spec,
            "per_rank": per_rank,
            "step": step,
            "units": [_NO_RATE, snapshot.scale],
            **{slot: torch.from_numpy(array) for slot, array in arrays.items()},
        }
    for request in collection.requests():
        engine.tell_scheduler(request)
    if collection.operations or fetches:  # a codec without state needs no running job
        engine.submit(collection.operations)
        residuals.run(gradients, fetches)
    for operation in collection.operations:
        try:
            operation.wait()
        except PeerLostError:  # a rank that has died took its state with it
            if engine.failed:
                raise
    state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "compression": gradients.choice.rules.text}
    state |= {"local_sizes": [len(ranks) for ranks in machines], "op": gradients.op, "tensors": entries}
    if gradients.shard:
        state["shard"] = gradients.shard
    return {**state, "checksum": _checksum(state)}


def saved_codecs(state: Mapping[str, Any]) -> dict[str, str]:
    """By tensor. Raises if the state is not whole."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise SetupError("this is not what compression_state_dict() returned")
    if state.get("version") != VERSION:
        raise SetupError(
            f"the compression state has version {state.get('version')!r}; this psrt reads version {VERSION}"
        )
    try:
        intact = _checksum(state) == state["checksum"]
    except (KeyError, TypeError, RuntimeError):
        intact = False
    if not intact:
        raise SetupError("the compression state is damaged: its checksum does not match")
    return {name: entry["codec"] for name, entry in state["tensors"].items()}


def _check(gradients: Gradients, state: Mapping[str, Any]) -> None:
    saved_codecs(state)
    if state.get("shard", "") != gradients.shard:
        of_state, of_rank = (shard or "the whole model" for shard in (state.get("shard"), gradients.shard))
        raise SetupError(f"the compression state is of {of_state}, but this rank holds {of_rank}")
    saved, own = state["tensors"], {gradients.own_name(parameter): parameter for parameter in gradients.names}
    for name in sorted(set(saved) ^ set(own)):
        raise SetupError(f"the compression state {'lacks' if name in own else 'has an unknown tensor,'} {name!r}")
    for name, parameter in own.items():
        entry, spec = saved[name], gradients.codec_of(parameter).spec
        if list(entry["shape"]) != list(parameter.shape):
            raise SetupError(
                f"{name!r} has shape {list(parameter.shape)}, but {entry['shape']} in the compression state"
            )
        order = list(gradients.tensor(parameter).shape)
        if entry["sent_as"][1:] != order and {RESIDUAL, MOMENTUM} & set(entry) and not gradients.choice.compressor:
            raise SetupError(f"{name!r} lies in memory as {order}, but its state as {entry['sent_as'][1:]}")
        if parse_spec(entry["codec"]).spec != spec:
            raise SetupError(
                f"{name!r} is compressed with {spec}, but its state is of {entry['codec']}: "
                f"call set_compression({state['compression']!r}) before loading"
            )


def _own_row(gradients: Gradients, tensor: TensorSpec, rows: Floats, per_rank: bool, local_sizes: list[int]) -> Floats:
    machines = shares.machines_of(gradients.group)
    if local_sizes == [len(ranks) for ranks in machines] and per_rank == parse_spec(tensor.codec).per_rank:
        holders = _holders(per_rank, machines)
        return np.array(rows[next(i for i, ranks in enumerate(holders) if gradients.group.engine.rank in ranks)])
    return np.asarray(np.average(rows, 0, None if per_rank else local_sizes), np.float32)


def _convert_to_op(gradients: Gradients, arrays: dict[str, Floats], per_rank: bool) -> None:
    """From a state of means to one of sums, or back."""
    on_machine = 1 if per_rank else len(shares.neighbours_of(gradients.group, gradients.group.engine.rank))
    for slot, ranks in ((RESIDUAL, on_machine), (_SERVER_RESIDUAL, len(gradients.group.members))):
        if slot in arrays:
            arrays[slot] *= ranks if gradients.op == "sum" else 1 / ranks


def load(gradients: Gradients, state: Mapping[str, Any]) -> None:
    _check(gradients, state)
    engine, stores, owed = gradients.group.engine, [], False
    gradients.lineages.update(gradients.names.keys())
    for parameter in gradients.names:
        entry = state["tensors"][gradients.own_name(parameter)]
        gradients.sent_as[parameter] = entry["sent_as"][0], tuple(entry["sent_as"][1:])
        tensor, step, scale = gradients.tensor(parameter), entry["step"], entry["units"][1]
        arrays = {slot: value.cpu().numpy().copy() for slot, value in entry.items() if isinstance(value, torch.Tensor)}
        if arrays:
            gradients.expect_state()
        for slot in {RESIDUAL, MOMENTUM} & set(arrays):
            arrays[slot], owed = (
                _own_row(gradients, tensor, arrays[slot], entry["per_rank"], list(state["local_sizes"])),
                True,
            )
        if state.get("op", gradients.op) != gradients.op:
            _convert_to_op(gradients, arrays, entry["per_rank"])
        if (of_servers := arrays.pop(_SERVER_RESIDUAL, None)) is not None:
            if not residuals.on_servers(gradients, tensor):
                arrays[RESIDUAL] = residuals.for_each_machine(gradients, of_servers) + arrays.get(
                    RESIDUAL, np.float32(0)
                )
            elif gradients.group.position == 0:
                stores.append(residuals.store(tensor, step, engine.rank, of_servers, scale))
        gradients.kept_steps[tensor.name] = step
        engine.states.replace(tensor.name, step, Snapshot.of(arrays, scale))
    residuals.run(gradients, stores)
    if any(_SERVER_RESIDUAL in entry for entry in state["tensors"].values()):
        # A server takes up its residual at a round's first push, so none may come before that is in place.
        gradients.group.vote(f"{gradients.prefix}/(servers have their state)", [0]).wait()
    local_sizes = [len(ranks) for ranks in shares.machines_of(gradients.group)]
    if owed and local_sizes != list(state["local_sizes"]) and gradients.group.position == 0:
        logger.warning(
            "%s: the compression state is of machines with %s ranks, and this job's have %s; every machine starts "
            "from the mean of the saved residuals and momenta, so nothing that was owed is lost",
            gradients.prefix,
            list(state["local_sizes"]),
            local_sizes,
        )


def restore(gradients: Gradients, state: Mapping[str, Any]) -> None:
    """With `auto`, the saved run's plan holds until this one has made its own."""
    before = gradients.choice
    try:
        if before.goal:
            gradients.use(before._replace(rules=rules_by_name(saved_codecs(state))))
        load(gradients, state)
    except SetupError:
        gradients.use(before)
        raise
