"""FSDP2, tensor parallelism and pipeline stages, on 2 machines of 2 ranks."""

import re

import pytest
from processes import Cluster, eventually, psrt_run, script
from verdicts import Verdicts, checks_in, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["psrt", "gloo"])
def job(request):
    def start(folder):
        variables = {"BACKEND": request.param, "PSRT_TIMEOUT": 60}
        done = psrt_run(script("sharded_checks.py", folder), 2, 2, 2, check=False, **variables)
        return Verdicts(folder, 4, done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("sharded_checks.py"))
def test_sharded(job, check):
    job.assert_passed(check)


@pytest.mark.parametrize("way", ["hook", "optimizer"])
def test_a_machine_dies_and_another_gets_each_shard(way, tmp_path):
    command = script("sharded_elastic.py", tmp_path, way)
    with Cluster(tmp_path, PSRT_MIN_WORKERS=1, PSRT_TIMEOUT=40, BYTEPS_LOCAL_SIZE=2) as cluster:
        victim, survivor = cluster.worker(0, command), cluster.worker(1, command)
        cluster.start("server"), cluster.start("scheduler")
        eventually(lambda: (tmp_path / "come").exists() or survivor.process.poll() is not None, 120)
        misfit = cluster.worker(2, command, DMLC_NUM_WORKER=3, BYTEPS_LOCAL_SIZE=1)
        assert misfit.wait() and "sharded differently: this rank holds shard 0/1" in misfit.output, misfit.output
        newcomer = cluster.worker(2, command, DMLC_NUM_WORKER=3)
        assert [survivor.wait(), newcomer.wait()] == [0, 0], survivor.output + newcomer.output
    of_victim, of_survivor, of_newcomer = (
        {(int(step), digest) for step, digest in re.findall(r"step (\d+) (\w{40})", role.output)}
        for role in (victim, survivor, newcomer)
    )
    assert len(of_survivor) == 10 and len(of_victim) == 3 and len(of_newcomer) == 4
    assert of_victim | of_newcomer <= of_survivor
