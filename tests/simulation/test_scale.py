"""Many members. Work is counted in executed lines, which no busy machine can disturb."""

import contextlib
import resource
import sys

import numpy as np
import pytest
from simulation import Simulation
from test_scheduler import Job
from test_simulation import in_place

from psrt.consensus.actions import PeerLostEvent, TickEvent
from psrt.protocol.messages import Barrier, Goodbye, Leave, Roster, Rostered


@contextlib.contextmanager
def counting(lines, phase):
    def trace(frame, event, _):
        lines[phase] += 1
        return trace

    lines[phase], before = 0, sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def scheduler_work(workers):
    job, lines = Job(workers, servers=2, min_workers=1), {}
    with counting(lines, "start"):
        job.server("first", 1)
        job.server("second", 2)
        for machine in range(workers):
            job.worker(machine, machine)
    with counting(lines, "barrier"):
        for machine in range(workers):
            job.say(machine, Barrier(0))
        job.event(TickEvent())
    with counting(lines, "deaths"):
        job.event(PeerLostEvent("second"))
        job.event(PeerLostEvent(workers - 1))
        job.say("first", Rostered(2))
    with counting(lines, "stop"):
        for machine in range(workers - 1):
            job.say(machine, Leave(()))
            job.say(machine, Goodbye(False, 2))
    assert [roster.epoch for roster in job.got(0, Roster)] == [0, 2] and job.got(0, Barrier)
    assert job.exit and not job.exit.error
    return lines


def test_the_schedulers_work_is_linear_in_its_members():
    few, many = scheduler_work(128), scheduler_work(1024)
    assert {phase: many[phase] / few[phase] for phase in few if many[phase] > 8.5 * few[phase]} == {}


@pytest.fixture
def many_descriptors():
    """Each worker's core has one."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_the_real_state_machines_run_1024_workers(many_descriptors):
    job = Simulation([1] * 1024, [1.0] * 4, lambda rank: (1 << 20, 64))
    arrays = [np.full(3 * 4096, rank, np.float32) for rank in range(1024)]

    def script(array):
        yield (operation := in_place("w", array))
        yield [operation]

    job.run(map(script, arrays))
    assert (np.array(arrays) == 511.5).all()
