"""The demo's transformer, trained by real jobs."""

import pytest
import torch
from processes import psrt_run, script

CODECS = ["none", "rotate:bits=1", "onebit", "topk"]


def train(folder, contenders, steps=20, optimizer="sgd", workers=4, local_size=1, **options):
    command = script("train_transformer.py", folder, steps, optimizer, *contenders)
    done = psrt_run(command, workers, local_size=local_size, GLOO_SOCKET_IFNAME="lo", **options)
    return [torch.load(folder / f"{rank}.pt") for rank in range(workers * local_size)], done.stderr


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def four_workers(tmp_path_factory):
    return train(tmp_path_factory.mktemp("job"), [*CODECS, "gloo"], servers=2, PSRT_COMPRESSION="bf16")[0]


def distance(one, other):
    return float((one["weights"] - other["weights"]).abs().max())


def test_exact_training_matches_torch_ddp(four_workers, record_property):
    record_property("distance", distance(four_workers[0]["none"], four_workers[0]["gloo"]))
    assert distance(four_workers[0]["none"], four_workers[0]["gloo"]) < 1e-5
    assert distance(four_workers[0]["topk"], four_workers[0]["gloo"]) > 1e-3


@pytest.mark.parametrize("codec", CODECS)
def test_replicas_are_bit_identical(four_workers, codec):
    assert all(torch.equal(rank[codec]["weights"], four_workers[0][codec]["weights"]) for rank in four_workers)


def test_the_transport_cannot_change_a_bit(four_workers, tmp_path):
    again, _ = train(tmp_path, CODECS, servers=3, BYTEPS_PARTITION_BYTES=50_000, BYTEPS_ENABLE_IPC=0)
    for codec in CODECS:
        assert torch.equal(again[3][codec]["weights"], four_workers[0][codec]["weights"]), codec


def test_two_machines_of_two_agree_and_each_sends_the_model_once(four_workers, tmp_path, record_property):
    ranks, log = train(tmp_path, ["none", "default"], workers=2, local_size=2, PSRT_COMPRESSION="onebit")
    model_bytes = ranks[0]["none"]["weights"].nbytes
    sent = [
        (first["none"]["bytes_sent"] + second["none"]["bytes_sent"]) / 20 for first, second in (ranks[:2], ranks[2:])
    ]
    record_property(
        "distance and models sent", (distance(ranks[0]["none"], four_workers[0]["none"]), sent[0] / model_bytes)
    )
    assert distance(ranks[0]["none"], four_workers[0]["none"]) < 1e-5
    assert sent == pytest.approx([model_bytes] * 2, rel=0.01)
    assert all(torch.equal(rank[name]["weights"], ranks[0][name]["weights"]) for rank in ranks for name in rank)
    assert log.count("compressing 14 of 42 gradients with onebit") == log.count("gradients are exact") == 1


def test_one_bit_sends_twenty_times_fewer_bytes(four_workers):
    dense, rotated = four_workers[0]["none"], four_workers[0]["rotate:bits=1"]
    assert dense["steps"] == rotated["steps"] == 20
    assert (
        dense["bytes_sent"] >= 20 * rotated["bytes_sent"] and dense["bytes_received"] >= 20 * rotated["bytes_received"]
    )


@pytest.mark.long
def test_rotate_keeps_up_with_dense(tmp_path):
    outcome = train(tmp_path, ["none", "rotate:bits=2", "rotate:bits=1"], 200, "adamw")[0][0]
    assert outcome["none"]["loss"] < 2.2
    assert outcome["rotate:bits=2"]["loss"] <= outcome["none"]["loss"] + 0.04
    assert outcome["rotate:bits=1"]["loss"] <= outcome["none"]["loss"] + 0.10
