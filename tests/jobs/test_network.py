"""Jobs on separate test hosts."""

import re
import sys
import time
from pathlib import Path

import pytest
from processes import Cluster, eventually, run, script

from benchmarks import network

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not network.available(), reason="needs root and iproute2")]
ROOT = Path(__file__).parents[2]


def test_hosts_find_their_addresses_and_notice_a_pulled_cable(tmp_path):
    forever = script("engine_loop.py", 10**6)
    with network.shaped_hosts(2, 1e9) as hosts, Cluster(tmp_path, servers=2, DMLC_PS_ROOT_URI=hosts[0].address) as job:
        near = [
            job.start("scheduler", host=hosts[0]),
            job.start("server", host=hosts[0]),
            job.worker(0, forever, host=hosts[0]),
        ]
        far = [job.start("server", host=hosts[1], DMLC_INTERFACE="eth0"), job.worker(1, forever, host=hosts[1])]
        eventually(lambda: "running" in near[-1].output and "running" in far[-1].output)
        # Half of the tensor goes to the server on the same host, and only that half by shared memory.
        assert 180_000 < int(far[-1].output.split()[-2]) < 220_000
        hosts[1].unplug()
        struck = time.monotonic()
        assert [role.wait() for role in near] == [1] * 3 and time.monotonic() - struck < 10
        assert [role.wait() for role in far] == [1] * 2 and time.monotonic() - struck < 20  # after a vain election
        assert all(hosts[1].address in role.output or "rank 1" in role.output for role in near)
        assert all("the scheduler at" in role.output for role in far)


@pytest.mark.long
def test_an_automatic_pace_follows_a_link_that_slows_down_and_recovers(tmp_path):
    def period():
        assert workers[0].process.poll() is None, workers[0].output
        chosen = re.findall(r"auto chose (?:lockstep|LocalSteps\((\d+))", workers[0].output)
        return int(chosen[-1] or 1) if chosen else 0

    with network.shaped_hosts(2, 1e9) as hosts, Cluster(tmp_path, servers=2, DMLC_PS_ROOT_URI=hosts[0].address) as job:
        job.start("scheduler", host=hosts[0]), [job.start("server", host=host) for host in hosts]
        workers = [job.worker(index, script("auto_pace.py", tmp_path), host=host) for index, host in enumerate(hosts)]
        eventually(period)
        assert period() <= 2
        time.sleep(4)  # for it to learn how long a round takes
        hosts[1].shape(3e6)
        eventually(lambda: period() >= 4, 90)
        hosts[1].shape(1e9)
        eventually(lambda: period() <= 2, 90)
        (tmp_path / "stop").touch()
        assert [role.wait() for role in job.roles] == [0] * 5, workers[0].output


def test_one_bit_puts_twenty_times_fewer_bytes_on_a_real_interface():
    command = [sys.executable, "-m", "benchmarks.training", "none", "rotate:bits=1", "--steps=8", "--rate=1gbit"]
    dense, rotated = (float(line.split()[4]) for line in run(command, cwd=ROOT).stdout.splitlines()[-2:])
    assert dense >= 20 * rotated > 0


def test_the_allreduce_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.allreduce", "--workers=2", "--spare=1", "--mib=1", "--repeats=1"]
    assert "as fast as Gloo" in run(command, cwd=ROOT).stdout
