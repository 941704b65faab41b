"""Workers that die, leave and arrive while a torch model trains."""

import json
import re
import sys
from pathlib import Path

import pytest
from processes import Cluster, eventually, psrt_run, script
from test_failover import finish
from test_scheduler import Job

from psrt.consensus.actions import PeerLostEvent, TickEvent
from psrt.protocol.messages import (
    Abort,
    Barrier,
    Goodbye,
    Leave,
    Ready,
    Roster,
    Rostered,
    Stall,
    Unreachable,
    Waiting,
    Waitlisted,
)


def steps(role):
    found = re.findall(r"step (\d+) (\w{40}) (.*\]\])\n", role.output)
    return [(int(step), digest, *json.loads(rest)) for step, digest, rest in found]


def reaches(role, size):
    eventually(lambda: role.process.poll() is not None or [s[3] for s in steps(role)[-3:]] == [size] * 3, 150)
    assert role.process.poll() is None, role.output[-3000:]


@pytest.mark.slow
def test_workers_die_and_join_until_no_founder_is_left(tmp_path):
    command = script("elastic_training.py", tmp_path)
    with Cluster(tmp_path, servers=2, PSRT_MIN_WORKERS=1) as cluster:
        first, second = cluster.worker(0, command), cluster.worker(1, command)
        services = [cluster.start(role) for role in ("server", "server", "scheduler")]
        eventually(lambda: len(steps(first)) > 5 or first.process.poll() is not None, 150)
        first.child().kill()
        reaches(second, 1)
        restarted = cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2)
        reaches(second, 3)
        second.child().kill()
        reaches(restarted, 2)
        finish(tmp_path, [restarted, *services])
    history = [entry for role in (first, second, restarted) for entry in steps(role)]
    last = max(step for step, *_ in history)
    assert sorted({(step, digest) for step, digest, *_ in history}) == sorted(
        {step: (step, digest) for step, digest, *_ in history}.values()
    )
    assert {step for step, *_ in history} == set(range(1, last + 1)) and steps(restarted)[0][0] > 8
    samples = [sample for *_, batch in history for sample in batch]
    assert len(set(samples)) == len(samples)


@pytest.mark.slow
def test_a_newcomer_between_two_passes_and_a_death_beside_a_sparse_embedding(tmp_path):
    command = script("late_arrival.py", tmp_path)
    with Cluster(tmp_path, PSRT_MIN_WORKERS=1, PSRT_TIMEOUT=40, PSRT_REPLICA_CHECK="error") as cluster:
        first, _ = cluster.worker(0, command), cluster.worker(1, command)
        cluster.start("server"), cluster.start("scheduler")
        eventually(lambda: (tmp_path / "come").exists() or first.process.poll() is not None)
        newcomer = cluster.worker(2, command, DMLC_NUM_WORKER=3)
        assert [first.wait(), newcomer.wait()] == [0, 0], first.output + newcomer.output


def local_steps(role):
    return [json.loads(line) for line in re.findall(r"step (\[.*\]\])\n", role.output)]


def takes_local_steps_among(role, size):
    eventually(lambda: role.process.poll() is not None or [s[2] for s in local_steps(role)[-20:]] == [size] * 20, 90)
    assert role.process.poll() is None, role.output[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("pace", ["streaming", "quorum", "auto"])
def test_workers_come_and_go_in_the_middle_of_a_run_of_local_steps(pace, tmp_path):
    command = script("stream_elastic.py", tmp_path, pace)
    with Cluster(tmp_path, PSRT_MIN_WORKERS=1, PSRT_TIMEOUT=40) as cluster:
        first, second = cluster.worker(0, command), cluster.worker(1, command)
        services = [cluster.start("server"), cluster.start("scheduler")]
        takes_local_steps_among(first, 2)
        third = cluster.worker(2, command, DMLC_NUM_WORKER=3)
        takes_local_steps_among(third, 3)
        first.child().kill()
        takes_local_steps_among(third, 2)
        fourth = cluster.worker(0, command)
        takes_local_steps_among(fourth, 3)
        (tmp_path / "suspend 1").touch()
        eventually(lambda: second.output.partition("resumed")[2].count("step") > 20 or second.process.poll())
        finish(tmp_path, [second, third, fourth, *services])
    assert len({re.search("ended (.*)", role.output)[1] for role in (second, third, fourth)}) == 1
    history = [entry for role in (first, second, third, fourth) for entry in local_steps(role)]
    samples = [(epoch, sample) for *_, epoch, batch in history for sample in batch]
    assert len(set(samples)) == len(samples) and local_steps(third)[0][0] > 20
    # Outer momentum lags, and each change of members ends a period early. No more than that is lost or added.
    assert all(abs(counter - step) < 12 for step, counter, *_ in history), [entry[:2] for entry in history]


@pytest.mark.slow
def test_suspend_and_resume():
    output = psrt_run(script("suspending.py"), workers=3).stdout
    assert (
        output.count("of 3") == 3
        and output.count("[rank 0] trained as 1 of 2") == output.count("[rank 0] trained as 0 of 2") == 1
    )


@pytest.mark.slow
def test_a_worker_that_suspends_alone_comes_back_with_the_others_state(tmp_path):
    first, second = re.findall(
        "ended .*", psrt_run(script("suspending_alone.py", tmp_path), PSRT_MIN_WORKERS=1, PSRT_TIMEOUT=60).stdout
    )
    assert first == second


@pytest.mark.slow
def test_the_example():
    output = psrt_run([sys.executable, Path(__file__).parents[2] / "examples/elastic.py"], PSRT_MIN_WORKERS=1).stdout
    assert float(re.search(r"epoch 20: step 1280, 2 ranks, .* loss (\S+)", output)[1]) < 0.3


@pytest.fixture
def job():
    job = Job(machines=2, servers=2, min_workers=1)
    job.worker("a", 0), job.worker("b", 1), job.server("s"), job.server("t", 2)
    return job


def confirm(job):
    for server in "st":
        job.say(server, Rostered(job.got(server, Roster)[-1].epoch))


def test_a_newcomer_waits_for_its_own_boundary_and_the_others(job):
    job.worker("c", 2, counts=(3, 2))
    job.say("a", Barrier(0, True)), job.say("b", Barrier(0, True))
    assert job.got("c", Waitlisted) and job.got("a", Barrier) and not job.got("c", Roster)
    job.say("c", Ready((0, 1))), job.say("a", Barrier(4, True))
    job.event(PeerLostEvent("b"))
    assert not job.got("c", Roster)  # the servers have yet to confirm
    confirm(job)
    assert [(r.rank, r.local_sizes, r.generation) for peer in "ac" for r in job.got(peer, Roster)[-1:]] == [
        (0, (1, 1), 1),
        (1, (1, 1), 1),
    ]


def test_a_newcomer_with_a_living_workers_id_is_turned_away(job):
    job.worker("twin", 1, host="twin")
    job.say("twin", Ready((0, 1))), job.say("a", Barrier(0, True)), job.say("b", Barrier(0, True))
    job.event(TickEvent(), now=31)
    assert "has DMLC_WORKER_ID=1 already" in job.got("twin", Abort)[0].text and not job.exit


def test_a_worker_that_suspends_alone_is_left_behind_and_returns_as_a_newcomer(job):
    job.say("b", Leave((), resumes=True)), job.say("b", Goodbye())
    job.worker("again", 1, resumes=True)
    job.event(TickEvent())
    assert not job.got("again", Waitlisted)
    job.say("a", Waiting((Stall("w", 0, "", (), 1.0, 1800.0, ()),)))
    job.event(TickEvent()), confirm(job)
    assert job.got("again", Waitlisted) and job.got("a", Roster)[-1].absent == (1,)


def test_a_worker_that_reaches_no_server_is_the_one_to_go(job):
    job.say("b", Unreachable((0, 1)))
    assert job.got("b", Abort) and len(job.got("s", Roster)[-1].servers) == 2
    job.say("a", Unreachable((1,)))
    assert "out of the reach of rank 0" in job.got("t", Abort)[0].text and not job.exit
