"""The README's command through outages, signals, odd networks and strangers."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from agents import ending, through, torchrun
from processes import BIN, Cluster, eventually, run

from benchmarks import network

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not network.available(), reason="needs root and iproute2")]
LIVES = Path(__file__).parent / "lives.py"


@pytest.fixture
def hosts():
    with network.shaped_hosts(3, None) as three:
        yield three


def job(folder, hosts, *arguments, compression="", **options):
    return torchrun(folder, [[*through(compression), LIVES, *(arguments or ["trains"])]] * 2, hosts=hosts, **options)


def progresses(roles, seconds=90, steps=10):
    before = roles[0].output.count("step ")
    eventually(lambda: roles[0].output.count("step ") >= before + steps or roles[0].process.poll() is not None, seconds)
    assert roles[0].process.poll() is None, ending(roles)[1]


def assert_ends_well(roles, folder):
    (folder / "stop").touch()
    codes, output = ending(roles)
    first, second = re.findall(r"ended with (\w+)", output)
    assert codes == [0, 0] and first == second and "psrt: error" not in output, output
    assert {"state", "param_groups"} <= torch.load(folder / "checkpoint.pt")[1].keys()
    return output


def processes_on(host):
    listed = subprocess.run(["ip", "netns", "pids", host.namespace], check=True, capture_output=True).stdout
    return [psutil.Process(int(pid)) for pid in listed.split()]


@pytest.mark.parametrize(
    ("seconds", "variables"),
    [
        (10, {}),
        pytest.param(10, {"PSRT_ENCRYPT": 1}, marks=pytest.mark.long),
        pytest.param(60, {}, marks=pytest.mark.long),
    ],
)
def test_an_outage_is_waited_out_with_a_warning(tmp_path, hosts, seconds, variables):
    with job(tmp_path, hosts, **variables) as roles:
        progresses(roles, steps=20)
        hosts[1].unplug()
        time.sleep(seconds)
        meanwhile = [role.output for role in roles]
        hosts[1].plug_in()
        progresses(roles, 150)
        assert_ends_well(roles, tmp_path)
    assert re.search(rf"worker 1 \({hosts[1].address} .* has been silent", meanwhile[0])
    assert re.search(f"the scheduler at {hosts[0].address}.* has been silent", meanwhile[1])


@pytest.mark.long
def test_an_outage_is_waited_out_under_bpslaunch_too(tmp_path, hosts):
    variables = {"DMLC_PS_ROOT_URI": hosts[2].address, "GLOO_SOCKET_IFNAME": network.INTERFACE}
    with Cluster(tmp_path, **variables) as cluster:
        command = ["env", "-C", str(tmp_path), str(BIN / "psrt"), "exec", str(LIVES), "trains"]
        roles = [cluster.worker(machine, command, host=hosts[machine]) for machine in range(2)]
        cluster.start("server", host=hosts[2]), cluster.start("scheduler", host=hosts[2])
        progresses(roles, steps=20)
        hosts[2].unplug()
        time.sleep(20)
        hosts[2].plug_in()
        progresses(roles)
        assert "has been silent" in assert_ends_well(roles, tmp_path)


@pytest.mark.long
def test_an_upload_that_fills_a_long_queue_is_waited_out(tmp_path, hosts):
    flood = "import socket, time\ns, end = socket.socket(type=socket.SOCK_DGRAM), time.time() + 4\n"
    flood += f"s.setsockopt(1, 32, 1 << 26)\nwhile time.time() < end: s.sendto(bytes(1400), ('{hosts[2].address}', 9))"
    with job(tmp_path, hosts, compression="rotate") as roles:
        progresses(roles)
        queue = ["qdisc", "replace", "dev", network.INTERFACE, "root", "tbf", "rate", "5mbit", "burst", "4000"]
        run(hosts[1].command("tc", *queue, "latency", "8s"))
        run(hosts[1].command(sys.executable, "-c", flood))
        progresses(roles, 120)
        assert "has been silent" in assert_ends_well(roles, tmp_path)


@pytest.mark.parametrize("variables", [{}, pytest.param({"PSRT_ENCRYPT": 1}, marks=pytest.mark.long)])
def test_a_rank_that_has_gone_is_still_noticed(tmp_path, hosts, variables):
    """Rank 0 waits in psrt alone, which would be patient for half an hour."""
    with job(tmp_path, hosts, "stuck", **variables) as roles:
        progresses(roles, steps=3)
        os.kill(int((tmp_path / "rank 1 went on").read_text()), signal.SIGKILL)
        assert roles[0].wait(30) == 1 and "PeerLostError" in roles[0].output
        eventually(lambda: not processes_on(hosts[0]) + processes_on(hosts[1]), 20)


@pytest.mark.long
def test_a_stuck_rank_gets_the_scripts_own_timeout(tmp_path, hosts):
    with job(tmp_path, hosts, "stuck", TIMEOUT=10) as roles:
        assert roles[0].wait(60) == 1 and re.search("for rank 1 to submit .* the timeout is 10 s", roles[0].output)


@pytest.mark.timeout(500)
@pytest.mark.parametrize("seconds", [0, pytest.param(310, marks=pytest.mark.long)])
def test_no_rank_waits_for_a_late_one_where_a_lazy_backend_does_not(tmp_path, hosts, seconds):
    with job(tmp_path, hosts, "late", seconds, TORCH_GLOO_LAZY_INIT=1, TIMEOUT=7200, STEPS=2) as roles:
        roles[0].wait(seconds + 60)
        assert ": attached to" in assert_ends_well(roles, tmp_path)


@pytest.mark.parametrize(("number", "compression"), [(signal.SIGTERM, ""), (signal.SIGUSR1, "topk")])
def test_a_signal_to_every_process_leaves_a_checkpoint(tmp_path, hosts, number, compression):
    with job(tmp_path, hosts, compression=compression) as roles:
        progresses(roles, steps=20)
        agents = {role.process.pid for role in roles}
        everyone = [process for host in hosts[:2] for process in processes_on(host)]
        assert len(everyone) == 7
        for process in everyone:
            if number == signal.SIGTERM or process.pid not in agents:  # torchrun dies of SIGUSR1
                process.send_signal(number)
        output = ending(roles)[1]
    assert len(set(re.findall(r"ended with (\w+)", output))) == 1 and "psrt: error" not in output, output
    state = torch.load(tmp_path / "checkpoint.pt")[1]["psrt"]["states"]["0"]["whole"]["codecs"]["tensors"]["weight"]
    assert state["residual"].any(1).all() and state["server_residual"].any() if compression else state["step"] >= 0


@pytest.mark.long
@pytest.mark.parametrize(("code", "compression"), [(0, "rotate"), (3, "topk")])
def test_a_rank_that_exits_early_does_not_keep_the_others_in_a_collective(tmp_path, hosts, code, compression):
    with job(tmp_path, hosts, "exits", code, compression=compression) as roles:
        assert roles[0].wait(90) == 1 and "Connection" in roles[0].output


def test_a_stranger_is_refused_and_the_owner_is_not(tmp_path, hosts):
    with job(tmp_path, hosts, compression="rotate") as roles:
        progresses(roles)
        services = [p.environ() for p in processes_on(hosts[0]) if "psrt.launch.service" in " ".join(p.cmdline())]
        place = {name: value for name, value in services[0].items() if name.startswith("DMLC_")}
        place |= {"DMLC_ROLE": "server", "DMLC_NODE_HOST": ""}
        store = "from psrt.objects import Client; Client().put('x', b'1')"
        for command in ([BIN / "psrt", "status"], [BIN / "bpslaunch"], [sys.executable, "-c", store]):
            done = run(hosts[2].command(*command), check=False, **place)
            assert done.returncode == 1 and "needs the job's PSRT_TOKEN" in done.stderr.splitlines()[-1]
        for host in hosts[:2]:
            assert "epoch 0" in run(host.command(BIN / "psrt", "status")).stdout
        port = re.search(r"--master-port=(\d+)", " ".join(map(str, roles[0].process.args)))[1]
        read = f"import torch; s = torch.distributed.TCPStore('{hosts[0].address}', {port})"
        read += "; print({key: s.get(key) for key in s.list_keys()})"
        stored = run(hosts[2].command(sys.executable, "-c", read)).stdout
        assert "psrt/" in stored and len(services[0]["PSRT_TOKEN"]) == 64 and services[0]["PSRT_TOKEN"] not in stored
        output = assert_ends_well(roles, tmp_path)
    for line in (
        "This is lossy",
        r"summary: model 0 exchanged gradients in \d+ backward passes; median step \S+ ms with compression",
        r"summary: rank 0 sent \S+ .B in place of \S+ .B, which saved \S+ .B \(1[345]\.\dx\)",
        r"summary: rank 0 sent another \S+ kB to other hosts over TCP, outside psrt",
        r"summary: rotate is lossy: its last sampled error was 0\.[3-6]",
    ):
        assert len(re.findall(line, output)) == 1, output


@pytest.mark.long
@pytest.mark.parametrize("variable", ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
def test_gradients_take_the_backends_interface(tmp_path, hosts, variable):
    first, second = (host.namespace for host in hosts[:2])
    run(["ip", "-n", first, "link", "add", "fast0", "type", "veth", "peer", "name", "fast0", "netns", second])
    for number, namespace in enumerate((first, second), 1):
        run(["ip", "-n", namespace, "address", "add", f"10.78.0.{number}/24", "dev", "fast0"])
        run(["ip", "-n", namespace, "link", "set", "fast0", "up"])
    name = "fast0" if variable.startswith("GLOO") else "ib,fast"
    with job(tmp_path, hosts, compression="none", STEPS=20, **{variable: name}) as roles:
        roles[0].wait()
        assert_ends_well(roles, tmp_path)
    assert hosts[0].bytes_sent() < 1e6  # one step's gradients


@pytest.mark.long
@pytest.mark.parametrize("hidden", [[1], [0], [0, 1]], ids=str)
def test_a_machine_that_nobody_can_dial_hosts_no_server(tmp_path, hosts, hidden):
    """As behind NAT, its own idea of its address leads nowhere."""
    each = [{}, {}]
    for index in hidden:
        run(["ip", "-n", hosts[index].namespace, "address", "add", f"10.79.{index}.1/32", "dev", "lo"])
        each[index] = {"DMLC_NODE_HOST": f"10.79.{index}.1"}
    with job(tmp_path, hosts, compression="rotate", each=each, STEPS=3) as roles:
        roles[0].wait()
        output = assert_ends_well(roles, tmp_path)
    if len(hidden) == 2:
        assert re.search("not attached to .*no machine can host a server", output)
    else:
        assert "going on without a server on 1 of 2 machines" in output and ": attached to" in output


@pytest.mark.long
@pytest.mark.parametrize("without", [0, 1])
def test_a_host_without_psrt_exec_is_named_and_the_job_trains(tmp_path, hosts, without):
    commands = [[*through(None if index == without else ""), LIVES, "trains"] for index in range(2)]
    with torchrun(tmp_path, commands, hosts=hosts, STEPS=3) as roles:
        roles[0].wait(60)
        output = assert_ends_well(roles, tmp_path)
    assert f"it does not run on rank {without}; is `-m psrt exec` in the command on every host?" in output
