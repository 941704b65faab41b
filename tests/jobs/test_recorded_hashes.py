"""A refactoring changes no bit of any result. A change to a codec records its hashes anew."""

import json
from pathlib import Path

import pytest
from processes import psrt_run, script

RECORDED = Path(__file__).with_name("recorded_hashes.json")
JOBS = {
    "2 machines": {"workers": 2, "servers": 1},
    "3 machines, small partitions": {
        "workers": 3,
        "servers": 3,
        "BYTEPS_PARTITION_BYTES": 9000,
        "BYTEPS_ENABLE_IPC": 0,
        "PSRT_CONNECTIONS": 2,
        "PSRT_SERVER_IO_THREADS": 2,
    },
    "2 machines of 3 ranks": {"workers": 2, "servers": 2, "local_size": 3},
    "1 machine of 2 ranks": {"workers": 1, "servers": 1, "local_size": 2},
    "a failover": {"workers": 2, "servers": 3, "KILL_SERVER_AT": 1},
}


def hashes_of(job, folder):
    done = psrt_run(script("result_hashes.py", folder), **JOBS[job])
    assert ("died" in done.stdout + done.stderr) == ("KILL_SERVER_AT" in JOBS[job])
    first, *others = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    assert len(others) + 1 == JOBS[job]["workers"] * JOBS[job].get("local_size", 1)
    assert all(of_rank == first for of_rank in others)
    return first


@pytest.mark.parametrize(
    "job",
    [pytest.param(job, marks=[] if job == "3 machines, small partitions" else [pytest.mark.slow]) for job in JOBS],
)
def test_results_are_those_recorded(job, tmp_path):
    column = list(JOBS).index(job)
    recorded = {name: row[column] for name, row in json.loads(RECORDED.read_text()).items() if row[column]}
    assert hashes_of(job, tmp_path) == recorded
