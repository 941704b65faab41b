"""Settings take effect, or psrt says why not."""

import json
import re

import pytest
from processes import Cluster, psrt_run, run, script


def output_of(done):
    return done.stdout + done.stderr


def test_each_unused_setting_gets_a_line(tmp_path):
    output = output_of(run(script("unused_settings.py", "wrappers"), PSRT_COMPRESSION="topk", PSRT_PLAN_DIR=tmp_path))
    for line in (
        "optimizer 0: PSRT_COMPRESSION=topk is unused, since the script passes compression= itself",
        "optimizer 0: PSRT_PLAN_DIR is unused",
        "model 0: compression= is unused, since another hook",
        "optimizer 2: compression= is unused, since DistributedDataParallel averages",
        "optimizer 2: backward_passes_per_step is unused",
    ):
        assert line in output
    assert "set PSRT_COMPRESSION" not in output and "optimizer 1: PSRT_COMPRESSION" not in output


@pytest.mark.slow
def test_compression_without_a_wrapper_gets_a_line():
    output = output_of(run(script("unused_settings.py", "no wrapper"), PSRT_COMPRESSION="topk"))
    assert output.count("PSRT_COMPRESSION is unused") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "fails", "speaks"), [("warn", False, True), ("error", True, True), ("off", 0, 0)])
def test_what_a_divergence_does(setting, fails, speaks):
    done = psrt_run(script("diverging.py"), check=False, PSRT_REPLICA_CHECK=setting)
    assert bool(done.returncode) == fails, output_of(done)
    assert ("first in '0.weight' and in 5 more: rank 0 against rank 1" in output_of(done)) == speaks


@pytest.mark.slow
def test_ranks_that_disagree_on_the_replica_check_fail_at_once(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start("server"), cluster.start("scheduler")
        workers = [
            cluster.worker(i, script("diverging.py"), PSRT_REPLICA_CHECK=s) for i, s in enumerate(["off", "warn"])
        ]
        assert all(worker.wait() and "PSRT_REPLICA_CHECK=off" in worker.output for worker in workers)


@pytest.mark.long
@pytest.mark.parametrize("schedule", ["restarts", "from and to zero", "a rate for each group"])
def test_error_feedback_survives_a_schedule(schedule):
    losses = json.loads(re.search("losses (.*)", psrt_run(script("schedules.py", schedule)).stdout)[1])
    assert max(losses.values()) < 1.5 * losses["none"] < 0.03, losses
