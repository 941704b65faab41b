"""Real roles, started with bpslaunch, that are misconfigured, die, freeze or run late."""

import signal
import socket
import sys
import time

import psutil
import pytest
import zmq
from processes import BIN, Cluster, eventually, psrt_run, run, script

from psrt.protocol import wire
from psrt.protocol.messages import Abort, Hello

ONCE, FOREVER = script("engine_loop.py", 3), script("engine_loop.py", 10**6)


def start_job(cluster, command=FOREVER, **second_worker):
    roles = {
        "rank 0": cluster.worker(0, command),
        "server 0": cluster.start("server"),
        "rank 1": cluster.worker(1, command, **second_worker),
        "the scheduler": cluster.start("scheduler"),
    }
    eventually(lambda: all("running" in roles[rank].output for rank in ("rank 0", "rank 1")))
    return roles


def assert_one_line_each(roles, *words):
    for role in roles:
        assert role.wait() == 1, role.output
        (line,) = [line for line in role.output.splitlines() if "running as" not in line]
        assert all(word in line for word in ("psrt: error: ", *words)), line


def test_every_role_exits_0_by_itself_and_the_port_is_free_at_once(tmp_path):
    with Cluster(tmp_path, DMLC_PS_ROOT_URI="localhost") as cluster:
        for _ in range(2):
            assert [role.wait() for role in start_job(cluster, ONCE).values()] == [0] * 4
            assert not cluster.roles[-1].output


def test_a_job_restarts_at_once_on_the_port_of_a_stopped_scheduler(tmp_path):
    with Cluster(tmp_path) as cluster:
        roles = start_job(cluster)
        roles["the scheduler"].process.terminate()
        assert all(role.wait() for role in roles.values())
        assert [role.wait() for role in start_job(cluster, ONCE).values()] == [0] * 4


@pytest.mark.slow
def test_shutdown_repeats_and_leaves_no_process_thread_memory_or_descriptor():
    first, *later = run(script("start_and_stop.py"), BYTEPS_FORCE_DISTRIBUTED=1).stdout.splitlines()
    assert first.startswith("0 0 0 ") and later == [first] * 2


@pytest.mark.parametrize("victim", ["rank 1", "server 0"])
@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_survivors_name_the_dead_within_10_seconds(tmp_path, victim, how):
    with Cluster(tmp_path) as cluster:
        roles = start_job(cluster)
        role = roles.pop(victim)
        (role.child() if victim == "rank 1" else role.process).send_signal(how)
        struck = time.monotonic()
        assert_one_line_each(roles.values(), victim, "died")
        assert time.monotonic() - struck < 10


@pytest.mark.slow
def test_a_forked_child_that_holds_the_sockets_does_not_hide_a_death(tmp_path):
    with Cluster(tmp_path) as cluster:
        # The shell outlives the worker, or the launcher would end the forked child with it.
        roles = start_job(
            cluster, ["sh", "-c", '"$@" || { [ -n "$FORK" ] && sleep 20; exit 1; }', "sh", *FOREVER], FORK=1
        )
        (worker,) = roles["rank 1"].child().children()
        worker.kill()
        assert roles["rank 0"].wait(10) == 1 and "rank 1 (worker 1" in roles["rank 0"].output
        roles["rank 1"].process.terminate()
        roles["rank 1"].wait()


def test_a_rank_that_holds_the_gil_is_late_not_dead(tmp_path):
    with Cluster(tmp_path, PS_HEARTBEAT_INTERVAL=0.2, PS_HEARTBEAT_TIMEOUT=1.5) as cluster:
        assert [role.wait() for role in start_job(cluster, ONCE, HOLD_GIL=4).values()] == [0] * 4


def test_a_late_rank_is_named_at_the_timeout(tmp_path):
    with Cluster(tmp_path, PSRT_TIMEOUT=1) as cluster:
        assert_one_line_each(start_job(cluster, ONCE, HOLD_GIL=4).values(), "for rank 1 to submit 'values'")


def test_a_rank_with_fewer_batches_is_named_with_the_tensor(tmp_path):
    with Cluster(tmp_path) as cluster:
        waiting = [cluster.start("scheduler"), cluster.start("server"), cluster.worker(0, FOREVER)]
        assert cluster.worker(1, ONCE).wait() == 0
        assert_one_line_each(waiting, "rank 1 (worker 1", "finished without submitting 'values'")


@pytest.mark.parametrize(
    "second_worker, words",
    [
        ({"LENGTH": 7}, ["ranks disagree about 'values'", "[100000]", "[7]"]),
        ({"DMLC_NUM_WORKER": 8}, ["DMLC_NUM_WORKER=8, but the scheduler has 2"]),
        (
            {"DMLC_WORKER_ID": 0, "DMLC_NODE_HOST": "127.0.0.2"},
            ["127.0.0.1", "127.0.0.2", "both claim DMLC_WORKER_ID=0"],
        ),
    ],
)
def test_disagreements_end_every_role_with_one_line(tmp_path, second_worker, words):
    with Cluster(tmp_path) as cluster:
        cluster.start("scheduler"), cluster.start("server"), cluster.worker(0, ONCE)
        cluster.start("worker", ONCE, **{"DMLC_WORKER_ID": 1, **second_worker})
        assert_one_line_each(cluster.roles, *words)


def test_a_missing_role_variable_is_named_there_and_the_worker_elsewhere(tmp_path):
    with Cluster(tmp_path, PSRT_START_TIMEOUT=4) as cluster:
        waiting = [cluster.start("scheduler"), cluster.start("server"), cluster.worker(0, ONCE)]
        assert_one_line_each([cluster.worker(1, ONCE, DMLC_ROLE="")], "DMLC_ROLE is not set")
        assert_one_line_each(waiting, "PSRT_START_TIMEOUT", "waiting for worker 1 (DMLC_WORKER_ID)")


def test_a_missing_scheduler_is_named(tmp_path):
    with Cluster(tmp_path, PSRT_START_TIMEOUT=1) as cluster:
        cluster.start("server"), cluster.worker(0, ONCE)
        assert_one_line_each(cluster.roles, f"waiting for the scheduler at 127.0.0.1:{cluster.port}")


def test_a_port_in_use_is_named(tmp_path):
    with Cluster(tmp_path) as cluster, socket.create_server(("127.0.0.1", cluster.port)):
        assert_one_line_each([cluster.start("scheduler")], f"port {cluster.port} (DMLC_PS_ROOT_PORT) is already in use")
        assert_one_line_each([cluster.start("server", DMLC_PORT=cluster.port)], "(DMLC_PORT) is already in use")


def test_strangers_are_refused_while_the_job_goes_on(tmp_path):
    with Cluster(tmp_path) as cluster, zmq.Context() as context:
        roles = start_job(cluster, ONCE, HOLD_GIL=3)
        listening = psutil.Process(roles["server 0"].process.pid).net_connections()
        (server_port,) = [entry.laddr.port for entry in listening if entry.status == psutil.CONN_LISTEN]
        messages = [(cluster.port, b"\xc1"), (server_port, b""), (server_port, wire.pack(Hello("other job", 0, False)))]
        for port, frame in messages:
            with context.socket(zmq.DEALER) as stranger:
                stranger.connect(f"tcp://127.0.0.1:{port}")
                stranger.send(frame)
                assert stranger.poll(10_000) and isinstance(wire.unpack(stranger.recv()), Abort)
        assert [role.wait() for role in roles.values()] == [0] * 4


@pytest.mark.parametrize("enabled", [1, 0])
def test_shared_memory_carries_payloads_to_a_server_on_the_same_host(enabled):
    # Whole chunks, since a short last one may travel alone, and then goes by TCP.
    output = psrt_run(ONCE, BYTEPS_ENABLE_IPC=enabled, LENGTH=1 << 17).stdout
    assert f"rank 0 of 2, {(4 << 17) * enabled} shared" in output


def test_a_machine_of_its_own_needs_no_scheduler_and_two_such_jobs_do_not_collide(tmp_path):
    with Cluster(tmp_path, workers=1, DMLC_NUM_SERVER="", DMLC_PS_ROOT_URI="", DMLC_PS_ROOT_PORT="") as cluster:
        for role in [cluster.worker(0, ONCE, BYTEPS_LOCAL_SIZE=3, HOLD_GIL=1) for _ in range(2)]:
            assert role.wait() == 0 and "[worker 0.2] running as rank 2 of 3" in role.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, variables, line",
    [
        ("ps.init()", {"DMLC_NUM_WORKER": "two"}, "DMLC_NUM_WORKER is 'two'"),
        (
            "ps.DistributedDataParallel(torch.nn.Linear(1, 1), compression='zip')",
            {},
            "compression='zip': unknown codec",
        ),
    ],
)
def test_a_set_up_mistake_in_a_script_has_no_traceback(code, variables, line):
    done = run([sys.executable, "-c", f"import torch, psrt.torch as ps; {code}"], check=False, **variables)
    assert done.returncode == 1 and done.stderr.startswith(f"psrt: error: {line}") and done.stderr.count("\n") == 1


def test_a_bad_default_codec_stops_the_launcher():
    done = run([BIN / "psrt", "demo"], check=False, PSRT_COMPRESSION="rotate:bits=9")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "PSRT_COMPRESSION='rotate:bits=9'" in done.stderr


@pytest.mark.slow
def test_an_exception_on_one_rank_is_raised_from_backward_on_the_other():
    done = psrt_run(script("crash.py"), check=False)
    assert done.returncode == 1
    assert "[rank 0] caught PeerLostError: rank 1 failed: KeyError: 'a bad batch'" in done.stdout


def test_the_services_do_not_import_torch():
    imports = "import sys, psrt.launch.cli, psrt.server.service, psrt.worker.engine"
    assert run([sys.executable, "-c", f"{imports}; print('torch' in sys.modules)"]).stdout == "False\n"
