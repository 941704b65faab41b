"""put, get, reduce and delete, on real servers."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Cluster, environment, eventually, run

import psrt
from benchmarks import network
from psrt.objects import Client, serve
from psrt.protocol.object_messages import PIECE_BYTES, Claim, Done, Form, Read, Refusal, Vanished, Write
from psrt.server.object_store import ObjectStore

CAP = 8 << 20
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def store():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PSRT_OBJECT_BYTES", str(CAP)), patch.setenv("PSRT_TOKEN", "a secret")
        with serve(servers=3) as client:
            yield client


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES + 1, 2 * CAP + 5])
def test_bytes_come_back_even_if_no_one_server_could_hold_them(store, size):
    store.put("some bytes é/*", data := noise(size))
    assert store.get("some bytes é/*", timeout=0) == data
    assert store.delete("some bytes é/*") and not store.delete("some bytes é/*")


def test_arrays_and_tensors_keep_their_type_and_shape(store):
    grid = np.arange(12).reshape(3, 4)
    for value in (grid.T, grid.astype(">f8"), grid > 4, grid[:0], np.array(2j), np.float16(1.5)):
        store.put("array", value)
        got = store.get("array")
        assert got.dtype.name == value.dtype.name and np.array_equal(got, value) and got.flags.writeable
        store.delete("array")
    for value in (torch.randn(3, 4).bfloat16().t(), torch.ones((), requires_grad=True), torch.ones(0, 2).bool()):
        store.put("tensor", value)
        torch.testing.assert_close(store.get("tensor"), value.detach(), rtol=0, atol=0)
        store.delete("tensor")


def test_get_waits_for_the_object_or_its_timeout(store):
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(store.get, "later") for _ in range(3)]
        started = time.monotonic()
        with pytest.raises(TimeoutError, match=r"0\.3 s of waiting for 'later'"):
            store.get("later", timeout=0.3)
        assert time.monotonic() - started >= 0.3
        pickle.loads(pickle.dumps(store)).put("later", data := noise(1 << 20))
        assert all(future.result() == data for future in waiting)
    with pytest.raises(psrt.ObjectExistsError, match="'later'"):
        store.put("later", b"another")
    assert store.get("later") == data and store.delete("later")


@pytest.mark.parametrize(("op", "dtype"), [("sum", "float32"), ("sum", "int64"), ("min", "float16"), ("MAX", "int8")])
def test_reduce_takes_the_first_k_and_tells_which(store, op, dtype):
    values = {name: np.random.default_rng(ord(name)).integers(-99, 99, (500, 301)).astype(dtype) for name in "cab"}
    with ThreadPoolExecutor() as pool:
        early = pool.submit(store.reduce, list("abcd"), op, k=2)
        for name, value in values.items():
            store.put(name, value)
        for reduced, names in ((early.result(), "ca"), (store.reduce(iter("abc"), op), "cab")):
            assert reduced.names == list(names) and reduced.value.dtype == dtype
            assert np.array_equal(reduced.value, getattr(np, op.lower())([values[name] for name in names], 0))
    with pytest.raises(psrt.PeerTimeoutError, match="waiting for 1 of 'd', 'e'"):
        store.reduce(list("abcde"), op, k=4, timeout=0)
    assert all(map(store.delete, "abc"))


def test_a_put_beyond_the_cap_is_refused_and_leaves_nothing(store):
    store.put("kept", data := noise(2 * CAP))
    with pytest.raises(psrt.ObjectLimitError, match=f"cannot put 'more'.* {CAP} that PSRT_OBJECT_BYTES"):
        store.put("more", data)
    assert store.get("kept") == data
    store.delete("kept")
    store.put("more", bytes(3 * CAP))
    store.delete("more")


def test_mistakes_are_named(store):
    store.put("ints", np.ones(3, int)), store.put("floats", np.ones(3)), store.put("complex", np.ones(3, complex))
    for error, text, call in (
        (psrt.TensorMismatchError, "'ints' is int64 .* 'floats' is float64", lambda: store.reduce(["ints", "floats"])),
        (ValueError, "one of sum, min, max", lambda: store.reduce(["ints"], "mean")),
        (ValueError, "min of complex128", lambda: store.reduce(["complex"], "min")),
        (ValueError, "named twice", lambda: store.reduce(["ints", "ints"])),
        (ValueError, "2 of 1", lambda: store.reduce(["ints"], k=2)),
        (TypeError, "list of names", lambda: store.reduce("ints")),
        (ValueError, "timeout is -1", lambda: store.get("ints", -1)),
        (TypeError, "not a str", lambda: store.put("text", "text")),
        (TypeError, "not of object", lambda: store.put("things", np.array([None]))),
        (TypeError, "must be a string", lambda: store.get(3)),
        (psrt.SetupError, "'host:port'.*'nowhere'", lambda: Client("nowhere")),
    ):
        with pytest.raises(error, match=text):
            call()
    assert all(map(store.delete, ["ints", "floats", "complex"]))


def test_a_client_needs_the_token_and_a_scheduler(store, monkeypatch):
    monkeypatch.setenv("PSRT_TOKEN", "another"), monkeypatch.setenv("PS_HEARTBEAT_TIMEOUT", "0.3")
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(psrt.PeerLostError, match="did not answer"):
        Client(f"127.0.0.1:{mute.getsockname()[1]}").get("anything")
    monkeypatch.delenv("PS_HEARTBEAT_TIMEOUT")
    with pytest.raises(psrt.SetupError, match="PSRT_TOKEN"):
        Client(store.address).get("anything")


def test_a_writer_that_dies_frees_the_name_for_readers_who_wait(store):
    with Client(store.address) as writer, ThreadPoolExecutor() as pool:
        with writer._connected() as connections:
            connections.ask(Claim(0, "half", Form("bytes", "uint8", (5,), 5)))
        with pytest.raises(psrt.PeerTimeoutError, match="still being put"):
            store.get("half", timeout=0)
        waiting = pool.submit(store.get, "half", 30)
        writer.close()

        def put_again():
            try:
                return store.put("half", b"whole") is None
            except psrt.ObjectExistsError:
                return False

        eventually(put_again)
        assert waiting.result() == b"whole" and store.delete("half")


def test_a_piece_is_passed_on_before_its_object_is_whole():
    store, piece = ObjectStore(CAP), memoryview(noise(PIECE_BYTES))
    assert store.handle(b"reader", Read(1, (7,), 0, "", "")) == store.handle(b"reader", Read(2, (7,), 1, "", "")) == []
    _, passed = store.handle(b"writer", Write(1, 7, 0, 2 * PIECE_BYTES), piece)
    assert passed == (b"reader", Done(1), piece)
    assert isinstance(store.handle(b"writer", Write(2, 7, 1, 2 * PIECE_BYTES), piece[:9])[0].message, Refusal)
    assert store.drop(7)[0][:2] == (b"reader", Vanished(2))
    assert store.handle(b"writer", Write(3, 7, 1, 2 * PIECE_BYTES), piece)[0].message == Vanished(3)
    assert store.used == 0


def test_clients_import_no_torch(store):
    program = "import sys, psrt.objects as o; o.Client(sys.argv[1]).put('x', b''); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, store.address], env=environment(), check=True)
    assert store.delete("x")


@pytest.mark.slow
def test_servers_come_and_go(tmp_path, monkeypatch):
    monkeypatch.setenv("PS_HEARTBEAT_TIMEOUT", "3")
    with (
        Cluster(tmp_path, workers=0, servers=2, PSRT_TOKEN="for the late server") as cluster,
        Client(f"127.0.0.1:{cluster.port}") as store,
    ):
        scheduler, killed, frozen = cluster.start("scheduler"), cluster.start("server"), cluster.start("server")
        values = np.arange(300_000.0)
        store.put("before", values)
        cluster.start("server")
        eventually(lambda: "has joined" in scheduler.output)
        store.put("after", values)
        assert np.array_equal(store.reduce(["before", "after"]).value, 2 * values)
        store.put("single", values, replicate=False)
        for server, how in ((killed, signal.SIGKILL), (frozen, signal.SIGSTOP)):
            os.kill(server.process.pid, how)
            assert np.array_equal(store.get("after"), values)
            with pytest.raises(psrt.ObjectLostError, match=r"'single' was lost with the server at 127\.0\.0\.1"):
                store.get("single")
            assert server is frozen or np.array_equal(store.reduce(["before", "after"]).value, 2 * values)
            store.put("single", values, replicate=False), store.delete("after"), store.put("after", values)
        assert store.reduce(["before", "after"], k=1).names == ["after"]  # both of its servers have gone
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(store.get, "later")
            scheduler.process.kill()
            store.put("later", values)
            assert np.array_equal(waiting.result(20), store.get("after"))
            waiting = pool.submit(store.get, "never")
            cluster.roles[-1].process.kill()
            with pytest.raises(psrt.PeerLostError, match="the scheduler"):
                waiting.result(40)


@pytest.mark.long
@pytest.mark.skipif(not network.available(), reason="needs network namespaces")
def test_the_ray_example_learns_from_three_tasks_of_four():
    # Ray listens on every interface and writes to the home folder, and its workers starve on a busy machine.
    with network.shaped_hosts(1, None) as (host,), tempfile.TemporaryDirectory() as folder:
        command = host.command(sys.executable, str(EXAMPLES / "ray_objects.py"))
        done = run(command, HOME=folder, RAY_TMPDIR=folder, RAY_worker_niceness=0)
    steps = re.findall(r"tasks \[\d, \d, \d\], error (\S+)", done.stdout)
    assert len(steps) == 12 and float(steps[-1]) < 0.01 < float(steps[0])
