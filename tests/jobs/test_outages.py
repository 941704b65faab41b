"""Real jobs on networks that reset, fall silent and drop large packets, and members that run out of memory."""

import resource
import socket
import time

import psutil
import pytest
from processes import Cluster, Role, eventually, script
from relay import Relay
from test_failover import assert_undisturbed, digests, finish, progresses, start
from test_succession import machines, on_test_hosts

from benchmarks import network
from psrt.transport import sockets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("timeout", "seconds"), [pytest.param(60, 20, marks=pytest.mark.long), (5, 2.5)])
def test_resets_and_refusals_are_ridden_out(tmp_path, timeout, seconds):
    variables = {"CODECS": "onebit none", "BYTEPS_ENABLE_IPC": 0, "BARRIERS": 1, "PSRT_TOKEN": "a secret"}
    with (
        Cluster(tmp_path, PS_HEARTBEAT_TIMEOUT=timeout, **variables) as cluster,
        Relay.beside_port_of_own("127.0.0.9") as to_server,
        Relay(("127.0.0.1", cluster.port)) as to_scheduler,
    ):
        behind_relay = {"DMLC_PS_ROOT_PORT": to_scheduler.port}
        workers = [cluster.worker(m, script("survivor.py", tmp_path), **behind_relay) for m in range(2)]
        variables = {**cluster.variables, **behind_relay, "DMLC_ROLE": "server", "DMLC_PORT": to_server.port}
        cluster.roles.append(Role(script("relayed_server.py"), variables, tmp_path / "server"))
        scheduler = cluster.start("scheduler")
        progresses(workers, 90)
        with to_server.resetting(), to_scheduler.resetting():
            time.sleep(seconds)
        progresses(workers, 5)
        finish(tmp_path, cluster.roles)
    assert_undisturbed(workers, codecs=("onebit", "none"))
    assert "only points there" not in scheduler.output


@pytest.mark.long
@on_test_hosts
@pytest.mark.parametrize(("timeout", "seconds"), [(60, 20), (5, 15)])
def test_silence_is_ridden_out_or_the_error_names_the_setting(tmp_path, timeout, seconds):
    with machines(tmp_path, 2, spare=True, PS_HEARTBEAT_TIMEOUT=timeout) as (cluster, hosts, workers, *_):
        for host in hosts:
            host.unplug()
        time.sleep(seconds)
        for host in hosts:
            host.plug_in()
        if timeout < seconds:
            assert all(role.wait() == 1 and "PS_HEARTBEAT_TIMEOUT" in role.output for role in cluster.roles)
        else:
            progresses(workers, 20)
            finish(tmp_path, cluster.roles)
            assert_undisturbed(workers)


@pytest.mark.long
@on_test_hosts
@pytest.mark.parametrize("inbound", [True, False])
def test_a_server_behind_a_black_hole_is_dropped(tmp_path, inbound):
    with network.shaped_hosts(3, None) as hosts, Cluster(tmp_path, 2, 2, DMLC_PS_ROOT_URI=hosts[0].address) as cluster:
        workers = [cluster.worker(m, script("survivor.py", tmp_path), host=hosts[0]) for m in range(2)]
        others = [cluster.start("scheduler", host=hosts[0]), cluster.start("server", host=hosts[1])]
        victim = cluster.start("server", host=hosts[2], DMLC_NODE_HOST=hosts[2].address)
        progresses(workers, 90)
        hosts[2].drop_large_packets(inbound)
        time.sleep(0.5)
        progresses(workers, 19.5)
        finish(tmp_path, workers + others)
        assert victim.wait() == 1 and "check the MTU" in workers[0].output
        assert_undisturbed(workers)


@pytest.mark.long
@on_test_hosts
def test_large_residuals_reach_a_new_server_over_a_slow_link(tmp_path):
    """Half of them move, which takes longer than a heartbeat's timeout."""
    variables = {"CODECS": "topk", "ELEMENTS": 36_000_000, "PSRT_TOKEN": "a"}

    def digests_with(joins):
        (folder := tmp_path / str(joins)).mkdir()
        with (
            network.shaped_hosts(3, 100e6) as hosts,
            Cluster(folder, DMLC_PS_ROOT_URI=hosts[0].address, **variables) as job,
        ):
            workers = [job.worker(m, script("survivor.py", folder), host=hosts[0]) for m in range(2)]
            job.start("scheduler", host=hosts[0]), job.start("server", host=hosts[1])
            progresses(workers, 90)
            if joins:
                job.start("server", host=hosts[2])
                eventually(lambda: "has joined" in workers[0].output)
            eventually(lambda: len(digests(workers[0])) >= 20, 120)
            finish(folder, job.roles)
            assert (hosts[2].bytes_sent() > 5e6) == joins
        return digests(workers[0])[:20]

    assert digests_with(joins=True) == digests_with(joins=False)


@on_test_hosts
def test_a_newcomer_that_cannot_reach_a_server_stalls_nobody(tmp_path):
    with machines(tmp_path, 2, PSRT_MIN_WORKERS=1) as (cluster, hosts, workers, servers, scheduler):
        hosts[-1].ignore(hosts[1])
        variables = {"DMLC_NUM_WORKER": 3, "PSRT_START_TIMEOUT": 6}
        newcomer = cluster.worker(2, script("survivor.py", tmp_path), host=hosts[-1], **variables)
        while newcomer.process.poll() is None:
            progresses(workers, 3)
        assert f"server 1 at {hosts[1].address}" in newcomer.output and "check firewalls" in newcomer.output
        finish(tmp_path, [*workers, *servers, scheduler])
        assert_undisturbed(workers)


@pytest.mark.parametrize("role", ["server", "worker"])
def test_a_member_that_runs_out_of_memory_is_dropped_alone(tmp_path, role):
    counts = {"workers": 2 + (role == "worker"), "servers": 3}
    with Cluster(tmp_path, **counts, PSRT_MIN_WORKERS=2, CODECS="none", BYTEPS_ENABLE_IPC=0) as cluster:
        workers, servers, scheduler = start(cluster, **counts)
        victim = (workers if role == "worker" else servers).pop()
        process = victim.child() if role == "worker" else psutil.Process(victim.process.pid)
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms,) * 2)
        (tmp_path / "grow").touch()
        assert victim.wait() != 0
        progresses(workers)
        finish(tmp_path, [*workers, *servers, scheduler])
        assert digests(workers[0]) == digests(workers[1])
        assert role == "worker" or "ran out of memory" in workers[0].output


@pytest.mark.parametrize("variables", [{}, {"BYTEPS_ZMQ_NTHREADS": 1}, {"PSRT_ENCRYPT": 1}])
def test_a_strangers_long_message_is_refused_by_its_header(tmp_path, variables):
    with Cluster(tmp_path, PSRT_TOKEN="a secret", CODECS="none", **variables) as cluster:
        workers, (server,), _ = start(cluster, servers=1)
        listening = psutil.Process(server.process.pid).net_connections()
        ports = [cluster.port, *(entry.laddr.port for entry in listening if entry.status == psutil.CONN_LISTEN)]
        mechanism = b"CURVE" if "PSRT_ENCRYPT" in variables else b"NULL"
        greeting = (b"\xff" + bytes(8) + b"\x7f\3\0" + mechanism).ljust(64, b"\0")
        ready = b"" if "PSRT_ENCRYPT" in variables else b"\4\x1c\5READY\x0bSocket-Type\0\0\0\6DEALER"
        for port in ports:
            with socket.create_connection(("127.0.0.1", port), 3) as stranger:
                stranger.sendall(greeting + ready + b"\2" + (sockets.MAX_FRAME_BYTES // 128).to_bytes(8, "big"))
                while stranger.recv(4096):  # until it hangs up, without having had a byte of the frame
                    pass
        progresses(workers)
        finish(tmp_path, cluster.roles)


def test_every_wrapper_can_be_saved_after_an_error(tmp_path):
    with Cluster(tmp_path, BYTEPS_PARTITION_BYTES=16384, BYTEPS_SCHEDULING_CREDIT=1) as cluster:
        first, _ = (cluster.worker(machine, script("saving_after_errors.py")) for machine in range(2))
        cluster.start("server"), cluster.start("scheduler")
        assert first.wait() == 0 and "resumed" in first.output, first.output[-3000:]
        assert "some gradients of the last step never arrived" in first.output


@pytest.mark.parametrize("pace", [[], ["streaming"]], ids=["lockstep", "streaming"])
def test_sigterm_takes_a_worker_out_at_a_step_boundary(tmp_path, pace):
    with Cluster(tmp_path, PSRT_MIN_WORKERS=1) as cluster:
        leaving, staying = (cluster.worker(m, script("spot_training.py", tmp_path, *pace)) for m in range(2))
        services = [cluster.start("server"), cluster.start("scheduler")]
        eventually(lambda: "step 9 2" in leaving.output, 120)
        leaving.process.terminate()
        assert leaving.wait(20) == 143 and "saved after step" in leaving.output, leaving.output
        eventually(lambda: " 1 " in staying.output.splitlines()[-1])
        finish(tmp_path, [staying, *services])
        assert "was told to leave" in staying.output and "died" not in staying.output
