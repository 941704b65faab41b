"""Real jobs that lose servers, workers and connections, and go on."""

import functools
import hashlib
import re
import signal
import sys
import time

import numpy as np
import pytest
from processes import BIN, SCRIPTS, Cluster, Role, eventually, psrt_run, script
from relay import Relay
from simulation import Simulation

from benchmarks import network

sys.path.append(str(SCRIPTS))
from survivor import gradient, in_place

on_test_hosts = [pytest.mark.slow, pytest.mark.skipif(not network.available(), reason="needs root and iproute2")]


def digests(role):
    return re.findall(r"step \d+ (\w{40})\n", role.output)


def progresses(workers, seconds=10):
    """Five more steps, so that the one that the fault struck is among them."""
    before = len(digests(workers[0]))
    eventually(lambda: len(digests(workers[0])) >= before + 5, seconds)


def finish(folder, roles):
    (folder / "stop").touch()
    assert [role.wait() for role in roles] == [0] * len(roles), "".join(role.output[-2000:] for role in roles)


@functools.cache
def undisturbed(steps, codecs=("none", "rotate")):
    found = []

    def rank(number):
        for step in range(steps):
            results = [gradient(number, step) for _ in codecs]
            operations = [in_place(codec, values, "mean", codec) for codec, values in zip(codecs, results, strict=True)]
            yield from (*operations, operations)
            found.extend([hashlib.sha1(np.array(results)).hexdigest()] * (number == 0))

    Simulation([1, 1], [1.0], lambda _: (1 << 20, 64)).run(map(rank, range(2)))
    return found


def assert_undisturbed(workers, **options):
    assert digests(workers[0]) == digests(workers[1]) == undisturbed(len(digests(workers[0])), **options)


def start(cluster, workers=2, servers=2, **variables):
    command = script("survivor.py", cluster.folder)
    started = [cluster.worker(machine, command, **variables) for machine in range(workers)]
    others = [cluster.start("server") for _ in range(servers)], cluster.start("scheduler")
    progresses(started, 90)
    return started, *others


def test_servers_are_killed_frozen_woken_and_added_without_changing_a_bit(tmp_path):
    with Cluster(tmp_path, servers=3, PSRT_TOKEN="a") as cluster:
        workers, (killed, frozen, last), scheduler = start(cluster, servers=3)
        killed.process.kill()
        progresses(workers)
        frozen.process.send_signal(signal.SIGSTOP)
        progresses(workers)
        frozen.process.send_signal(signal.SIGCONT)
        assert frozen.wait() == 1 and re.search("took this process for dead|died or became", frozen.output)
        late = cluster.start("server")
        eventually(lambda: "has joined" in workers[0].output)
        progresses(workers)
        last.process.kill()  # so the latecomer carries everything
        progresses(workers)
        finish(tmp_path, [*workers, late, scheduler])
        assert_undisturbed(workers)
        assert all(f"pid {server.process.pid}) died" in workers[1].output for server in (killed, frozen, last))


def test_with_server_residuals_replicas_agree_and_the_log_says_what_was_lost(tmp_path):
    with Cluster(tmp_path, servers=2, CODECS="onebit topk") as cluster:
        workers, servers, scheduler = start(cluster)
        servers[0].process.kill()
        progresses(workers)
        finish(tmp_path, [*workers, servers[1], scheduler])
        assert digests(workers[0]) == digests(workers[1])
        assert "without any residuals that it held" in workers[0].output


@pytest.mark.parametrize("secured", [{}, pytest.param({"PSRT_ENCRYPT": 1}, marks=pytest.mark.slow)])
def test_residuals_move_with_their_chunks_to_a_new_server(tmp_path, secured):
    with Cluster(tmp_path, servers=2, CODECS="onebit topk:ratio=0.1", PSRT_TOKEN="a", **secured) as cluster:
        workers, *_ = start(cluster)
        cluster.start("server")
        eventually(lambda: "has joined" in workers[0].output)
        progresses(workers)
        finish(tmp_path, cluster.roles)
        assert_undisturbed(workers, codecs=("onebit", "topk:ratio=0.1"))


@pytest.mark.parametrize("secured", [{}, {"PSRT_TOKEN": "open sesame", "PSRT_ENCRYPT": 1}])
def test_dropped_connections_heal_with_nothing_lost_or_doubled(tmp_path, secured):
    with Cluster(tmp_path, servers=1, CODECS="onebit none", BYTEPS_ENABLE_IPC=0, **secured) as cluster:
        # The server advertises an address at which only a relay listens, and the workers reach the scheduler by one.
        to_server, to_scheduler = Relay.beside_port_of_own("127.0.0.9"), Relay(("127.0.0.1", cluster.port))
        with to_server, to_scheduler:
            command = script("survivor.py", tmp_path)
            workers = [cluster.worker(machine, command, DMLC_PS_ROOT_PORT=to_scheduler.port) for machine in range(2)]
            others = [
                cluster.start("scheduler"),
                Role(
                    script("relayed_server.py"),
                    {**cluster.variables, "DMLC_ROLE": "server", "DMLC_PORT": to_server.port},
                    tmp_path / "server",
                ),
            ]
            cluster.roles.append(others[1])
            progresses(workers, 90)
            for relays in [[to_server], [to_scheduler], [to_server, to_scheduler]] * 2:
                for relay in relays:
                    relay.drop_connections()
                progresses(workers)
            finish(tmp_path, workers + others)
        assert_undisturbed(workers, codecs=("onebit", "none"))
        assert "has reconnected to server 0" in others[0].output


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_the_rest_go_on_without_a_worker_and_it_does_no_harm_if_it_wakes(tmp_path, how):
    with Cluster(tmp_path, workers=3, PSRT_MIN_WORKERS=2, CODECS="none") as cluster:
        (*workers, victim), servers, scheduler = start(cluster, workers=3, servers=1)
        (process := victim.child()).send_signal(how)
        progresses(workers)
        if how == signal.SIGSTOP:
            process.send_signal(signal.SIGCONT)
        assert victim.wait() != 0
        finish(tmp_path, [*workers, *servers, scheduler])
        assert digests(workers[0]) == digests(workers[1]) and "rank 2 (worker 2" in workers[0].output
        last = len(digests(workers[0])) - 1
        assert digests(workers[0])[last] == undisturbed(4, ("none",))[last % 4]  # the mean of two


@pytest.mark.slow
def test_psrt_run_outlives_a_server_and_a_worker(tmp_path):
    command = [BIN / "psrt", "run", "--workers", "2", "--servers", "2", "--", *script("survivor.py", tmp_path)]
    job = Role(command, {"PSRT_MIN_WORKERS": 1}, tmp_path / "log")
    try:
        progresses([job], 90)
        children = {(e := child.environ())["DMLC_ROLE"] + e.get("RANK", ""): child for child in job.children()}
        for victim in ("server", "worker0"):
            children[victim].send_signal(signal.SIGKILL if victim == "server" else signal.SIGSTOP)
            eventually(lambda: f"pid {children[victim].pid}) died" in job.output)  # noqa: B023
        progresses([job])
        finish(tmp_path, [job])
        assert "the job went on without it" in job.output
    finally:
        job.process.kill()


def test_psrt_run_reports_a_failure_that_nobody_outlives():
    program = "import os, sys, time; late = int(os.environ['RANK']); time.sleep(late); sys.exit(7 * late)"
    assert psrt_run([sys.executable, "-c", program], check=False, PSRT_MIN_WORKERS=1).returncode == 7


@pytest.mark.parametrize("cut", [pytest.param(cut, marks=on_test_hosts) for cut in ("server", "worker", "path")])
def test_a_cut_link(tmp_path, cut):
    """Hosts 0 and 1 have a worker and a server each. Host 2 has the victim."""
    with (
        network.shaped_hosts(4, 1e9) as hosts,
        Cluster(
            tmp_path,
            2 + (cut == "worker"),
            2 + (cut != "worker"),
            DMLC_PS_ROOT_URI=hosts[3].address,
            PSRT_MIN_WORKERS=2,
        ) as cluster,
    ):
        command = script("survivor.py", tmp_path)
        workers = [cluster.worker(machine, command, host=hosts[machine]) for machine in range(2)]
        others = [cluster.start("scheduler", host=hosts[3]), *(cluster.start("server", host=h) for h in hosts[:2])]
        victim = (
            cluster.worker(2, command, host=hosts[2]) if cut == "worker" else cluster.start("server", host=hosts[2])
        )
        progresses(workers, 90)
        if cut == "path":  # the scheduler still hears both ends
            hosts[2].ignore(hosts[0])
        else:
            hosts[2].unplug()
        time.sleep(0.5)
        progresses(workers, 9.5)
        finish(tmp_path, workers + others)
        assert victim.wait() == 1
        assert digests(workers[0]) == digests(workers[1])
        if cut != "worker":
            assert_undisturbed(workers)


@pytest.mark.slow
def test_a_server_whose_loop_is_busy_is_late_and_not_unreachable(tmp_path):
    more_than_a_socket_holds = {"LENGTH": 1 << 25, "BYTEPS_PARTITION_BYTES": 1 << 22, "BYTEPS_SCHEDULING_CREDIT": 16}
    with Cluster(tmp_path, BYTEPS_ENABLE_IPC=0, PSRT_SERVER_IO_THREADS=1, **more_than_a_socket_holds) as cluster:
        cluster.start("scheduler")
        variables = {**cluster.variables, "DMLC_ROLE": "server"}
        cluster.roles.append(Role(script("busy_server.py"), variables, tmp_path / "server"))
        for machine in range(2):
            cluster.worker(machine, script("engine_loop.py", 1))
        finish(tmp_path, cluster.roles)
