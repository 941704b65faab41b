"""Jobs that host their own scheduler and servers, under the real torchrun, srun and mpirun."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import daemons
import psutil
import pytest
import torch.distributed as dist
from processes import BIN, SCRIPTS, Role, eventually, free_port, is_gone, run, script

from benchmarks import network
from psrt import SetupError
from psrt.foreign_launchers import detect

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", *["--allow-run-as-root"] * (os.geteuid() == 0)]
# Once all ranks have ended, the agent that hosts the store may leave before another has read the exit barrier's key.
AGENTS_OWN_RACE = re.compile(r"^\[W.*TCPStore.*\n(?:(?!\[W|psrt).*\n)*.*Error waiting on exit barrier(?s:.*)", re.M)
needs_hosts = pytest.mark.skipif(not network.available(), reason="needs root and iproute2")
needs_mpirun = pytest.mark.skipif(not daemons.program("orted"), reason="needs Open MPI 4")
needs_slurm = pytest.mark.skipif(not daemons.program("slurmd"), reason="needs Slurm")


def reports(output):
    return sorted(map(json.loads, re.findall(r"report (\{.*\})", output)), key=lambda report: report["rank"])


def assert_nothing_left(found):
    eventually(lambda: all(is_gone(pid) for report in found for pid in (report["pid"], *report["services"])), 10)


def assert_job(output, places, services):
    """`places` has each rank's local rank and size, and `services` the number of processes that it hosts."""
    found, size = reports(output), len(places)
    assert [(report["rank"], report["torch_rank"]) for report in found] == [(n, n) for n in range(size)], output
    assert all(report["totals"] == [size * (size + 1) / 2] for report in found)
    assert [tuple(report["local"]) for report in found] == places
    assert [len(report["services"]) for report in found] == services
    assert "psrt: error" not in output and "TCPStore" not in output
    assert_nothing_left(found)


@pytest.fixture
def agents(tmp_path):
    started = []

    def start(mode, *options, sizes=(1, 1), hosts=()):
        for index, size in enumerate(sizes):
            command = [str(BIN / "torchrun"), f"--nnodes={len(sizes)}", f"--node-rank={index}", *options]
            command += [f"--nproc-per-node={size}", str(SCRIPTS / "self_hosted.py"), mode]
            started.append(Role(hosts[index].command(*command) if hosts else command, {}, tmp_path / f"{index}.log"))
        return started

    yield start
    for agent in started:
        agent.process.terminate()
        agent.wait()


def on_loopback():
    return "--master-addr=127.0.0.1", f"--master-port={free_port()}"


def finished(roles):
    codes = [role.wait(180) for role in roles]
    output = "".join(AGENTS_OWN_RACE.sub("", role.output) for role in roles)
    assert not any(codes), output
    return output


@pytest.mark.slow
def test_torchrun_on_one_machine_needs_no_service(agents):
    assert_job(finished(agents("backend", *on_loopback(), sizes=[2])), [(0, 2), (1, 2)], [0, 0])


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_host_of_the_scheduler_was_killed(agents):
    found = reports(finished(agents("die-once", *on_loopback(), "--max-restarts=1")))
    assert [(report["totals"], len(report["services"])) for report in found] == [([3], 2)] * 2 + [([3], 1)] * 2
    assert_nothing_left(found)


@pytest.mark.long
def test_the_recipe_for_elastic_torchrun_outlives_the_host_of_rank_0(tmp_path):
    assert (
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun"
        in (BIN.parents[1] / "docs/recipes/spot-machines.md").read_text()
    )
    steady_host = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    settings = "is_host=0,last_call_timeout=5,keep_alive_interval=1"
    command = [BIN / "torchrun", "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-conf={settings}"]
    command += [f"--rdzv-endpoint=127.0.0.1:{steady_host.port}", "--local-addr=127.0.0.1", SCRIPTS / "self_hosted.py"]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    roles = [Role([*command, "stay-with-others"], variables, tmp_path / f"{index}.log") for index in range(2)]
    try:
        eventually(lambda: all([3] in [report["totals"] for report in reports(role.output)] for role in roles), 120)
        lost, left = sorted(roles, key=lambda role: reports(role.output)[-1]["rank"])
        for process in [*psutil.Process(lost.process.pid).children(recursive=True), lost.process]:
            process.kill()
        assert left.wait(120) == 0 and [1] in [report["totals"] for report in reports(left.output)], left.output
    finally:
        for role in roles:
            role.process.terminate()
            role.wait()


@pytest.mark.slow
def test_services_do_not_outlive_ranks_that_are_all_killed(agents):
    roles = agents("stay", *on_loopback())
    eventually(lambda: all(reports(role.output) for role in roles), 120)
    found = reports(roles[0].output + roles[1].output)
    for report in found:
        os.kill(report["pid"], signal.SIGKILL)
    assert [len(report["services"]) for report in found] == [2, 1]
    assert_nothing_left(found)


@pytest.mark.slow
@needs_hosts
def test_torchrun_on_machines_of_different_sizes(agents):
    with network.shaped_hosts(2, None) as hosts:
        output = finished(agents("init", f"--master-addr={hosts[0].address}", sizes=[1, 2], hosts=hosts))
    assert_job(output, [(0, 1), (0, 2), (1, 2)], [2, 1, 0])


@pytest.mark.slow
@needs_mpirun
def test_mpirun_on_one_machine():
    done = run([*MPIRUN, "-n", "2", *script("self_hosted.py", "backend")], OMPI_MCA_oob_tcp_if_include="lo")
    assert_job(done.stdout + done.stderr, [(0, 2), (1, 2)], [0, 0])


@pytest.mark.slow
@needs_mpirun
@needs_hosts
def test_mpirun_on_two_machines(tmp_path):
    with network.shaped_hosts(2, None) as hosts:
        shell = tmp_path / "enter"  # in place of ssh; Open MPI tells hosts apart by name
        shell.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {hosts[1].namespace} unshare -u sh -c "hostname b; $*"')
        shell.chmod(0o755)
        options = ["--mca", "plm_rsh_agent", str(shell), "--host", ",".join(host.address for host in hosts)]
        done = run(hosts[0].command(*MPIRUN, *options, "-n", "2", *script("self_hosted.py", "init")))
    assert_job(done.stdout + done.stderr, [(0, 1), (0, 1)], [2, 1])


@pytest.fixture(scope="module")
def on_slurm(tmp_path_factory):
    with network.shaped_hosts(2, None) as hosts, daemons.slurm(tmp_path_factory.mktemp("slurm"), hosts) as variables:
        yield lambda *command, **more: run(hosts[0].command(*command), **variables, **more)


@pytest.mark.long
@needs_slurm
@needs_hosts
@pytest.mark.parametrize(
    "options, places, services",
    [
        (["--nodes=1", "--ntasks=2"], [(0, 2), (1, 2)], [0, 0]),
        (["--nodes=2", "--ntasks=3", "--distribution=cyclic"], [(0, 2), (0, 1), (1, 2)], [2, 1, 0]),
    ],
)
def test_srun(on_slurm, options, places, services):
    done = on_slurm("srun", *options, *script("self_hosted.py", "init"))
    assert_job(done.stdout + done.stderr, places, services)


@pytest.mark.long
@needs_slurm
@needs_hosts
def test_the_sbatch_script(on_slurm, tmp_path):
    recipe, log = Path(__file__).parents[2] / "launcher" / "slurm.sbatch", tmp_path / "log"
    smaller = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1"]
    on_slurm("sbatch", "--wait", f"--output={log}", *smaller, recipe, *script("self_hosted.py", "backend"))
    assert_job(log.read_text(), [(0, 1), (0, 1)], [2, 1])


@pytest.mark.slow
@pytest.mark.parametrize("rank, words", [(0, "waiting for rank 1"), (1, "waiting for rank 0 at 127.0.0.1:")])
def test_a_rank_that_never_starts_is_named_in_one_line(rank, words):
    place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    done = run(script("self_hosted.py", "init"), check=False, PSRT_START_TIMEOUT=1, **place)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1


SLURM_STEP = {
    "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "4", "SLURM_STEP_NODELIST": "rack[2-3]gpu[08-09,11],cpu1",
}  # fmt: skip


def test_slurm_ranks_meet_on_the_first_node_at_a_port_of_their_step():
    launch = detect(SLURM_STEP)
    assert (launch.rank, launch.size, launch.host) == (5, 8, "rack2gpu08")
    assert launch.port != detect({**SLURM_STEP, "SLURM_STEP_ID": "1"}).port
    assert detect({**SLURM_STEP, "MASTER_ADDR": "head", "MASTER_PORT": "1234"})[2:4] == ("head", 1234)


@pytest.mark.parametrize(("task", "has_terminal", "size"), [("3", False, 8), ("0", False, 8), ("0", True, None)])
def test_an_srun_inside_slurms_shell_has_all_its_tasks(task, has_terminal, size):
    controller, terminal = os.openpty()
    with subprocess.Popen(["sleep", "60"], stdin=terminal if has_terminal else subprocess.PIPE) as first:
        launch = detect(
            {**SLURM_STEP, "SLURM_PTY_PORT": "4000", "SLURM_PROCID": task, "SLURM_TASK_PID": str(first.pid)}
        )
        first.kill()
    os.close(controller), os.close(terminal)
    assert (launch and launch[:2]) == (size and (int(task), size))


def test_the_innermost_launcher_counts():
    assert detect({**SLURM_STEP, "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head"})[:2] == (1, 2)
    assert detect({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None


@pytest.mark.parametrize("rank, words", [("1", "MASTER_ADDR is not set"), ("2", "below WORLD_SIZE"), ("x", "RANK is")])
def test_a_launchers_bad_variable_is_named(rank, words):
    with pytest.raises(SetupError, match=words):
        detect({"RANK": rank, "WORLD_SIZE": "2"})
