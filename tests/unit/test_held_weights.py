"""Asynchronous training's weights, between workers' copies and servers that come and go."""

import random

import numpy as np
import pytest

from psrt import ProtocolError
from psrt.compression.state import StateStore
from psrt.protocol.messages import TensorSpec
from psrt.protocol.pace_messages import Weights
from psrt.server.held_weights import HeldWeights
from psrt.worker import weight_copy
from psrt.worker.weight_copy import WeightCopy

SHAPES = [(3,), (0, 4), (70, 130), (5, 5)]
LENGTH = sum(map(np.prod, SHAPES))
START = np.arange(LENGTH, dtype=np.float64) % 7 + 1


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(weight_copy, "_MIN_SHARD_BYTES", 1 << 14)


def copy_for(rank, size, codec="none", dtype="float64"):
    tensors = [TensorSpec(f"t{i}", dtype, shape, "sum", codec if i == 2 else "none") for i, shape in enumerate(SHAPES)]
    return WeightCopy("optimizer 0", 1, rank, size, tensors, START.astype(dtype))


def exchange(copy, server, outgoing):
    for _, message, payload in outgoing:
        for answer in server.handle(0, message, payload):
            copy.on_weights(answer.message, answer.payload)
    assert copy.settled


def test_no_change_is_lost_or_doubled_whatever_is_delayed_repeated_or_dies():
    for seed in range(250):
        simulate(random.Random(seed))


def simulate(rng):
    """Change n of rank r is 4 ** (5 r + n), so a weight's digits count how often each was added."""
    size, steps = rng.randint(1, 4), 5
    copies, made = {rank: copy_for(rank, size) for rank in range(size)}, [0] * size
    servers = {index: HeldWeights() for index in range(rng.randint(1, 3))}
    epochs, heard, network = [(0, list(copies), list(servers))], dict.fromkeys(copies, 0), []

    def send(rank, outgoing):
        network.extend((rank, *message) for message in outgoing)

    def deliver():
        rank, server, message, payload = network[index := rng.randrange(len(network))]
        if rng.random() > 0.1:
            del network[index]
        if isinstance(message, Weights):
            if rank in copies:
                copies[rank].on_weights(message, payload)
        elif server in servers:
            network.extend((to, server, *answer) for to, *answer in servers[server].handle(rank, message, payload))

    def fault():
        kind, live = rng.choice(["server", "server", "frozen", "new", "worker", "link"]), list(epochs[-1][2])
        if kind == "link":
            cut = rng.choice(list(copies)), rng.choice(live)
            network[:] = [item for item in network if item[:2] != cut]
        if kind == "worker" and len(copies) > 1:
            del copies[rng.choice(list(copies))]
        if kind == "new" or len(live) == 1:
            live.append(100 + len(epochs))
            servers[live[-1]] = HeldWeights()
        if kind in ("server", "frozen"):
            gone = live.pop(rng.randrange(len(live)))
            if kind == "server":  # a frozen one goes on answering
                del servers[gone]
        epochs.append((len(epochs), list(copies), live))

    def advance(last):
        rank = rng.choice(list(copies))
        if heard[rank] < len(epochs) - 1:
            heard[rank] += 1
            send(rank, copies[rank].on_epoch(*epochs[heard[rank]]))
        elif copies[rank].settled and made[rank] < last:
            change = np.full(LENGTH, 4.0 ** (steps * rank + made[rank]))
            made[rank] += 1
            encoded = copies[rank].encode(change, 0, StateStore()) if made[rank] <= steps else None
            send(rank, copies[rank].exchange(encoded))

    for rank, copy in copies.items():
        send(rank, copy.on_epoch(*epochs[0]))
    for last in (steps, steps + 1):  # the second pass only pulls
        for moves in range(100_000):
            if all(made[rank] == last and copy.settled for rank, copy in copies.items()):
                break
            draw = rng.random()
            fault() if draw < 0.01 and moves < 400 else deliver() if draw < 0.7 and network else advance(last)
        else:
            pytest.fail("the workers are stuck")
    for copy in copies.values():
        added = (copy.values - START).astype(np.int64)
        for rank in range(size):
            times = np.array([added >> 2 * (steps * rank + n) & 3 for n in range(steps)])
            assert (times == 1).all() if rank in copies else (times <= 1).all()
        assert copy.changes >= steps * len(copies)
        assert np.array_equal(copy.values, next(iter(copies.values())).values)


@pytest.mark.parametrize("codec", ["topk:ratio=0.1", "onebit", "rotate:bits=4", "bf16", "u8bit", "randomk:ratio=0.2"])
def test_compressed_changes_add_up(codec):
    copy, server, states = copy_for(0, 1, codec, "float32"), HeldWeights(), StateStore()
    exchange(copy, server, copy.on_epoch(0, [0], [0]))
    change = np.random.default_rng(0).normal(size=LENGTH).astype(np.float32)
    for step in range(100):
        encoded = copy.encode(change, step, states)
        exchange(copy, server, copy.exchange(encoded))
    assert sum(len(payload) for _, payload in encoded) < 0.51 * change.nbytes
    assert np.linalg.norm((copy.values - START) / 100 - change) < 0.25 * np.linalg.norm(change)


def test_a_malformed_change_is_refused_and_leaves_the_weights():
    copy, server = copy_for(0, 1, "topk", "float32"), HeldWeights()
    exchange(copy, server, copy.on_epoch(0, [0], [0]))
    _, change, payload = copy.exchange(copy.encode(np.ones(LENGTH, np.float32), 0, StateStore()))[0]
    for parts, data in (
        (change.parts, payload[:-1]),
        (change.parts[:-1], payload),
        (change.parts * 2, memoryview(bytes(payload) * 2)),
        ((change.parts[0]._replace(end=99),), payload),
    ):
        with pytest.raises(ProtocolError, match="corrupt"):
            server.handle(0, change._replace(parts=parts), data)
    exchange(copy, server, copy.exchange(None))
    assert np.array_equal(copy.values, START)
