"""compression="auto" and the replay of plans, in real jobs."""

import re
import sys
from pathlib import Path

import pytest
from processes import Cluster, eventually, psrt_run, run, script
from verdicts import checks_in, on_machines_of_2_and_1, shared_job

from benchmarks import network
from psrt.planner.plan import load_plan
from psrt.planner.profile import load_profile

SLOW_LINK = "tc qdisc change dev eth0 root tbf rate 20mbit burst 5000 latency 50ms"
needs_network = pytest.mark.skipif(not network.available(), reason="needs root and iproute2")


@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        return on_machines_of_2_and_1(folder, script("auto_checks.py", folder), PSRT_PLAN_DIR=folder / "plans")

    return shared_job(request, start)


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_in("auto_checks.py"))
def test_in_a_job(job, check):
    job.assert_passed(check)


@pytest.mark.slow
def test_the_plan_is_logged_with_its_gain(job):
    output = job.verdicts_of("check_auto_switches_every_rank_after_seven_steps").output
    assert re.search(r"model 0: auto chose 2 with rotate:bits=1, 4 exact .* predicts .* dense \([\d.]+x\)", output)


def test_a_launcher_refuses_a_mistaken_goal_or_a_damaged_plan(tmp_path):
    (tmp_path / "plan.json").write_text("{")
    for setting, message in (("auto:bits=2", "no setting 'bits'"), (tmp_path / "plan.json", "not valid JSON")):
        done = psrt_run(["true"], check=False, PSRT_COMPRESSION=setting)
        assert done.returncode == 1 and message in done.stderr


@pytest.mark.slow
def test_auto_times_the_kernels_of_a_simulated_gpu(tmp_path, shim_library):
    psrt_run(script("auto_on_gpu.py", tmp_path / "profile.json"), SHIM_LIBRARY=shim_library)
    profile = load_profile(tmp_path / "profile.json")
    assert profile.hardware.device == "cuda" and profile.codecs["rotate"].gpu and not profile.codecs["none"].gpu


@pytest.mark.long
@needs_network
def test_auto_measures_a_real_link_and_follows_it_when_it_slows(tmp_path):
    variables = {"PSRT_COMPRESSION": "auto:slack=10%", "PSRT_PLAN_DIR": tmp_path}
    with network.shaped_hosts(2, 1e9) as hosts, Cluster(tmp_path, 2, 2, DMLC_PS_ROOT_URI=hosts[0].address) as job:
        job.start("scheduler", host=hosts[0])
        for machine, host in enumerate(hosts):
            job.start("server", host=host)
            job.worker(machine, script("auto_training.py", tmp_path / "stop", 0.3), host=host, **variables)
        leader, plan = job.roles[2], tmp_path / "model-0.plan.json"
        eventually(lambda: "auto chose" in leader.output, 120)
        assert "auto chose no compression" in leader.output
        for host in hosts:
            run(host.command(*SLOW_LINK.split()))
        eventually(lambda: plan.exists() and "rotate" in load_plan(plan).codecs["2.weight"], 120)
        (tmp_path / "stop").touch()
        assert not any(role.wait() for role in job.roles), leader.output
    assert "the bandwidth has changed" in leader.output
    assert load_profile(tmp_path / "model-0.profile.json").cluster.bandwidth == pytest.approx(20e6, rel=0.25)


@pytest.mark.slow
def test_auto_plans_again_as_members_go_and_come(tmp_path):
    command = script("auto_training.py", tmp_path / "stop", 0.01)
    with Cluster(tmp_path, 2, 2, PSRT_MIN_WORKERS=1, PSRT_COMPRESSION="auto") as job:
        leader, other = job.worker(0, command), job.worker(1, command)
        doomed, *services = (job.start(role) for role in ("server", "server", "scheduler"))

        def plans_for(members):
            eventually(lambda: members in leader.output or leader.process.poll() is not None, 120)
            assert members in leader.output

        plans_for("2 machines of 1 rank, 2 colocated")
        doomed.process.kill()
        plans_for("the members have changed: 2 machines of 1 rank, 1 colocated")
        newcomer = job.worker(2, command, DMLC_NUM_WORKER=3)
        plans_for("the members have changed: 3 machines")
        other.child().kill()
        eventually(lambda: "2 machines" in leader.output.rpartition("3 machines")[2], 120)
        (tmp_path / "stop").touch()
        assert not any(role.wait() for role in (leader, newcomer, *services)), leader.output + newcomer.output


@pytest.mark.slow
@needs_network
def test_the_benchmarks_run():
    root, python = Path(__file__).parents[2], [sys.executable, "-m"]
    arguments = ["benchmarks.auto", "rotate", "--workers=2", "--steps=1", "--rounds=1", "--rate=1gbit"]
    assert "best fixed codec, rotate" in run([*python, *arguments], cwd=root).stdout
    assert "3 random models" in run([*python, "benchmarks.planner", "--random=3"], cwd=root).stdout
