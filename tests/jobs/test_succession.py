"""Real jobs whose scheduler is killed, frozen, cut off, restarted and stopped."""

import contextlib
import json
import re
import signal
import time

import psutil
import pytest
from processes import BIN, Cluster, Role, eventually, run, script
from test_failover import assert_undisturbed, digests, finish, progresses, start

from benchmarks import network

on_test_hosts = pytest.mark.skipif(not network.available(), reason="needs root and iproute2")
SECURED = {"PSRT_TOKEN": "open sesame"}


def successor_among(servers):
    eventually(lambda: any("has taken over" in server.output for server in servers), 15)
    (successor,) = [server for server in servers if "has taken over" in server.output]
    return successor


def status(cluster, *address):
    return json.loads(run([BIN / "psrt", "status", "--json", *address], **cluster.variables).stdout)


@pytest.mark.parametrize("secured", [SECURED, pytest.param({**SECURED, "PSRT_ENCRYPT": 1}, marks=pytest.mark.slow)])
def test_a_killed_scheduler_and_then_its_successor_change_no_bit(tmp_path, secured):
    with Cluster(tmp_path, servers=2, BARRIERS=1, **secured) as cluster:
        workers, servers, scheduler = start(cluster)
        scheduler.process.kill()
        progresses(workers, 15)
        successor = successor_among(servers)
        servers.append(cluster.start("server"))  # it knows only the old address
        eventually(lambda: "has joined" in workers[0].output)
        assert len(status(cluster)["members"]) == 5
        restarted = cluster.start("scheduler")
        eventually(lambda: "only points there" in restarted.output)
        servers.remove(successor)
        successor.process.kill()
        progresses(workers, 15)
        eventually(lambda: restarted.output.count("only points there") == 2)
        finish(tmp_path, [*workers, *servers, restarted])
        assert_undisturbed(workers)


@pytest.mark.slow
@pytest.mark.parametrize("secured", [{}, {**SECURED, "PSRT_ENCRYPT": 1}])
def test_a_frozen_scheduler_is_replaced_and_does_not_rule_when_it_wakes(tmp_path, secured):
    with Cluster(tmp_path, servers=1, BARRIERS=1, CODECS="onebit none", **secured) as cluster:
        workers, servers, scheduler = start(cluster, servers=1)
        scheduler.process.send_signal(signal.SIGSTOP)
        progresses(workers, 15)
        scheduler.process.send_signal(signal.SIGCONT)
        eventually(lambda: "only points there" in scheduler.output)
        progresses(workers)
        finish(tmp_path, [*workers, *servers, scheduler])
        assert_undisturbed(workers, codecs=("onebit", "none"))


@pytest.mark.parametrize("has_successor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigterm_to_the_scheduler_ends_the_job(tmp_path, has_successor):
    with Cluster(tmp_path, servers=2) as cluster:
        workers, servers, scheduler = start(cluster)
        if has_successor:
            scheduler.process.kill()
            successor_among(servers)
            scheduler = cluster.start("scheduler")
            eventually(lambda: "only points there" in scheduler.output)
        scheduler.process.terminate()
        assert scheduler.wait(5) == -signal.SIGTERM
        assert all(role.wait(5) == 1 and "the scheduler was told to stop" in role.output for role in workers + servers)


@pytest.mark.slow
def test_psrt_run_outlives_its_scheduler(tmp_path):
    command = [BIN / "psrt", "run", "--workers", "2", "--", *script("survivor.py", tmp_path)]
    job = Role(command, {"BARRIERS": 1}, tmp_path / "log")
    try:
        progresses([job], 90)
        next(child for child in job.children() if child.environ()["DMLC_ROLE"] == "scheduler").kill()
        time.sleep(4)  # for which the launcher lets a failed job speak
        progresses([job])
        finish(tmp_path, [job])
        assert "scheduler was killed by signal 9 (Killed); the job went on without it" in job.output
    finally:
        job.process.kill()


@contextlib.contextmanager
def machines(tmp_path, count, **variables):
    """Each has a worker and a server. The scheduler is on the first, or on a spare host."""
    with network.shaped_hosts(count + 1, None) as hosts:
        root = hosts[-1 if variables.pop("spare", False) else 0]
        with Cluster(tmp_path, count, count, DMLC_PS_ROOT_URI=root.address, BARRIERS=1, **variables) as cluster:
            workers = [cluster.worker(m, script("survivor.py", tmp_path), host=hosts[m]) for m in range(count)]
            servers = [cluster.start("server", host=host) for host in hosts[:count]]
            scheduler = cluster.start("scheduler", host=root)
            progresses(workers, 90)
            yield cluster, hosts, workers, servers, scheduler


@pytest.mark.slow
@on_test_hosts
def test_a_scheduler_whose_link_is_cut_is_replaced(tmp_path):
    with machines(tmp_path, 2, spare=True) as (_, hosts, workers, servers, scheduler):
        hosts[-1].unplug()
        time.sleep(0.2)
        progresses(workers, 14.8)
        hosts[-1].plug_in()
        eventually(lambda: "only points there" in scheduler.output)
        finish(tmp_path, [*workers, *servers, scheduler])
        assert_undisturbed(workers)


@pytest.mark.slow
@on_test_hosts
def test_a_job_outlives_the_machine_of_its_scheduler_and_then_that_of_the_successor(tmp_path):
    with machines(tmp_path, 4, PSRT_MIN_WORKERS=2, DMLC_PORT=9001) as (cluster, hosts, workers, servers, scheduler):
        living, lost = [0, 1, 2, 3], 0
        for _ in range(2):
            living.remove(lost)
            hosts[lost].unplug()  # and its processes live on, as the minority
            time.sleep(0.2)
            progresses([workers[living[0]]], 14.8)
            lost = servers.index(successor_among([servers[machine] for machine in living]))
        pointed = {"DMLC_PS_ROOT_URI": hosts[sum(living) - lost].address, "DMLC_PS_ROOT_PORT": 9001}
        newcomer = cluster.start("server", host=hosts[-1], **pointed)
        eventually(lambda: "has joined" in workers[lost].output)
        shown = run(hosts[-1].command(BIN / "psrt", "status", "--json"), **pointed).stdout
        assert len(json.loads(shown)["members"]) == 5
        finish(tmp_path, [newcomer, *(roles[machine] for roles in (workers, servers) for machine in living)])
        assert digests(workers[living[0]]) == digests(workers[living[1]])
        for role in [scheduler, *(roles[m] for roles in (workers, servers) for m in range(4) if m not in living)]:
            assert role.wait() == 1 and re.search(
                "error: .* (no server|no successor).*PS_HEARTBEAT_TIMEOUT", role.output
            )


@pytest.mark.long
@on_test_hosts
def test_the_spot_recipe(tmp_path):
    """The manual's commands, on three machines. The first gets notice and goes, and a new one takes its place."""
    manual = (BIN.parents[1] / "docs/recipes/spot-machines.md").read_text()
    (tmp_path / "start.sh").write_text(re.search(r"```sh\n(#!.*?)```", manual, re.DOTALL)[1])
    training = script("spot_training.py", tmp_path)
    with network.shaped_hosts(4, None) as hosts, contextlib.ExitStack() as cleanup:

        def boot(index, worker_id, *scheduler):
            variables = {"PATH": f"{BIN}:/usr/bin:/bin:/usr/sbin", "PSRT_TOKEN": "a secret", "WORKERS": 3}
            variables |= {"JOB_HOST": scheduler[0].address, "JOB_PORT": scheduler[1], "WORKER_ID": worker_id}
            command = hosts[index].command("bash", str(tmp_path / "start.sh"), *training)
            cleanup.callback(power_off, machine := Role(command, variables, tmp_path / f"machine{index}"))
            return machine

        def power_off(machine):
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(machine.process.pid).children(recursive=True):
                    process.kill()
            machine.process.kill()

        def steps(machine):
            return [
                (int(s), int(size), digest)
                for s, size, digest in re.findall(r"step (\d+) (\d) (\w{40})", machine.output)
            ]

        def reaches(machine, size):
            eventually(lambda: [s[1] for s in steps(machine)[-5:]] == [size] * 5, 120)

        first, *others = (boot(index, index, hosts[0], 9000) for index in range(3))
        reaches(others[0], 3)
        first.process.terminate()
        assert first.wait(20) == 143 and "saved after step" in first.output
        hosts[0].unplug()
        before = len(steps(others[0]))
        eventually(lambda: len(steps(others[0])) > before + 5, 20)
        others.append(boot(3, 0, hosts[2], 9001))
        reaches(others[-1], 3)
        finish(tmp_path, others)
    history = {(step, digest) for machine in (first, *others) for step, _, digest in steps(machine)}
    assert sorted(step for step, _ in history) == list(range(1, len(history) + 1))
    assert "was told to leave" in others[0].output and "rank 0 (worker 0" in others[0].output
    assert not re.search(r"rank \d \(worker.* died", others[0].output)
