"""Training out of lockstep, in real jobs."""

import pytest
from processes import BIN, Cluster, psrt_run, run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job

SCRIPTS = "stream_checks.py", "pace_checks.py"


@pytest.fixture(scope="module", params=["machines of 2 and 1", "alone"])
def job(request):
    def start(folder):
        command = script("torch_checks.py", folder, *SCRIPTS)
        if request.param == "alone":
            done = run(command, check=False)
            return Verdicts(folder, 1, done.stderr, done.returncode)
        return on_machines_of_2_and_1(folder, command)

    return shared_job(request, start)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check for name in SCRIPTS for check in checks_in(name)])
def test_pace(job, check):
    job.assert_passed(check)


@pytest.mark.slow
def test_training_goes_on_when_servers_and_a_worker_are_killed(tmp_path):
    with Cluster(tmp_path, workers=3, servers=3, PSRT_MIN_WORKERS=2, PSRT_TIMEOUT=60) as cluster:
        services = [cluster.start("server") for _ in range(3)] + [cluster.start("scheduler")]
        command = script("pace_faults.py", *(server.process.pid for server in services[:2]))
        victim, *survivors = (cluster.worker(machine, command) for machine in range(3))
        for role in (*survivors, *services[2:]):
            assert role.wait(120) == 0, "".join(role.output for role in cluster.roles)
        assert victim.wait() and all("all is accounted for" in role.output for role in survivors)
        assert services[3].output.count("died or became unreachable") == 3


@pytest.mark.slow
def test_a_late_rank_is_named_and_one_machine_needs_no_server(tmp_path):
    with Cluster(tmp_path, workers=1, servers=0, PSRT_TIMEOUT=8) as cluster:
        machine = cluster.worker(0, script("pace_late.py"), BYTEPS_LOCAL_SIZE=2)
        assert machine.wait() and "set BYTEPS_FORCE_DISTRIBUTED=1" in machine.output, machine.output
    assert "4 rounds" in machine.output and "5 rounds" not in machine.output
    assert "rank 0 has waited 8 s for rank 1 to call step() or finish()" in machine.output


@pytest.fixture(scope="module")
def job_of_models(request):
    def start(folder):
        command = [str(BIN / "psrt"), "exec", "--compression=none", *script("paced_model_checks.py", folder)[1:]]
        done = psrt_run(command, local_size=2, check=False, PSRT_TIMEOUT=40, PSRT_PACE="4,fragments=2,delay=1")
        return Verdicts(folder, 4, done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_in("paced_model_checks.py"))
def test_a_model_with_a_pace(job_of_models, check):
    job_of_models.assert_passed(check)
