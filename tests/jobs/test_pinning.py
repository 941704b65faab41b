import os
import sys

import pytest
from processes import BIN, run

from psrt import config
from psrt.launch import pinning


@pytest.fixture
def shares(tmp_path, monkeypatch):
    """On a machine of two NUMA nodes with four cores each. CPUs n and n + 8 are one core's threads."""
    files = {"node/node0/cpulist": "0-3,8-11", "node/node1/cpulist": "4-7,12-15", "node/node2/cpulist": ""}
    files |= {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")

    def plan(workers, allowed=range(16), servers=0, system=tmp_path, **variables):
        found = pinning.core_shares(config.parse(variables), workers, servers, frozenset(allowed), system)
        return [sorted(share) for share in found]

    plan.warnings = []
    monkeypatch.setattr(pinning.logger, "warning", lambda text, *values: plan.warnings.append(text % values))
    return plan


def test_shares_keep_to_nodes_and_whole_cores(shares):
    assert shares(1) == [list(range(16))]
    assert shares(3) == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert shares(4, allowed=[1, 2, 3, 4]) == [[1], [2], [3], [4]]


@pytest.mark.parametrize("allowed", [range(16), range(3, 9), [0, 8, 15], range(4)])
def test_every_allowed_cpu_goes_to_one_worker(shares, allowed):
    for workers in range(1, len(allowed) + 1):
        found = shares(workers, allowed)
        assert len(found) == workers and all(found) and sorted(cpu for share in found for cpu in share) == list(allowed)


def test_nothing_is_pinned_without_enough_cores_or_when_switched_off(shares):
    assert shares(3, [0, 1]) == [[0, 1]] * 3
    assert shares(2, [0, 1], servers=1) == shares(2, [0, 1], BYTEPS_NUMA_ON="0") == [[0, 1]] * 2


def test_an_unknown_topology_is_one_node(shares, tmp_path):
    assert shares(2, range(4), system=tmp_path / "absent") == [[0, 1], [2, 3]]


def test_stated_cores_are_cut_to_the_cpuset_and_the_blacklist(shares):
    stated = {"BYTEPS_VISIBLE_CPU_CORES": "1, 4 - 5:14-99999999999", "BYTEPS_CPU_BLACKLIST": "4"}
    assert shares(2, **stated) == [[1, 5], [14, 15]] and not shares.warnings
    assert shares(3, range(3), BYTEPS_CPU_BLACKLIST="0") == [[1, 2]] * 3


@pytest.mark.parametrize(
    "name, value",
    [
        *[("BYTEPS_VISIBLE_CPU_CORES", value) for value in ("0,1", "0:64", "0;1", "1-0:1", ":1")],
        *[("BYTEPS_CPU_BLACKLIST", value) for value in ("0-1", "first")],
    ],
)
def test_an_unusable_list_is_ignored_with_a_warning(shares, name, value):
    assert shares(2, [0, 1], **{name: value}) == [[0], [1]]
    (warning,) = shares.warnings
    assert warning.startswith(f"ignoring {name}={value!r}: ")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_are_pinned_inside_the_launchers_own_cpus():
    cpus = sorted(os.sched_getaffinity(0))[-2:]
    command = ["taskset", "-c", ",".join(map(str, cpus)), BIN / "bpslaunch", sys.executable, "-c"]
    done = run(
        [*command, "import os; print(*os.sched_getaffinity(0))"],
        DMLC_ROLE="worker",
        DMLC_NUM_WORKER=1,
        BYTEPS_LOCAL_SIZE=2,
    )
    assert sorted(int(line.partition("] ")[2]) for line in done.stdout.splitlines()) == cpus
