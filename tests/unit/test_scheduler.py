import pytest

from psrt import PeerLostError, PeerTimeoutError, SetupError
from psrt.consensus import snapshot
from psrt.consensus.actions import Exit, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.protocol.messages import (
    Abort,
    Barrier,
    Goodbye,
    Leave,
    Notice,
    Register,
    Roster,
    Rostered,
    RoundCount,
    Stall,
    Waiting,
)
from psrt.protocol.progress import Progress
from psrt.scheduler.state import SchedulerState


class Job:
    def __init__(self, machines=2, servers=1, min_workers=0):
        self.counts, self.min_workers = (machines, servers), min_workers
        self.state = SchedulerState("job", machines, servers, start_seconds=300, now=0, min_workers=min_workers)
        self.inbox, self.warnings, self.exit = {}, [], None

    def event(self, event, now=0):
        for action in self.state.handle(event, now):
            if isinstance(action, Send):
                self.inbox.setdefault(action.peer, []).append(action.message)
            elif isinstance(action, Warn):
                self.warnings.append(action.text)
            else:
                self.exit = action

    def say(self, peer, message, now=0):
        self.event(MessageEvent(peer, message), now)

    def worker(self, peer, machine, local_rank=0, local_size=1, host=None, counts=None, resumes=False):
        host = host or f"host{machine}"
        self.say(
            peer,
            Register(
                "worker",
                *counts or self.counts,
                host,
                1,
                host,
                0,
                machine,
                local_rank,
                local_size,
                None,
                self.min_workers,
                resumes,
            ),
        )

    def server(self, peer, port=1):
        self.say(peer, Register("server", *self.counts, "spare", 1, "spare", port, min_workers=self.min_workers))

    def got(self, peer, kind):
        return [message for message in self.inbox.get(peer, []) if type(message) is kind]


@pytest.fixture
def running():
    job = Job()
    job.worker("b", 1, 0, 2)
    job.server("s")
    job.worker("c", 1, 1, 2)
    job.worker("a", 0)
    return job


def test_ranks_are_prefix_sums_whatever_the_order_of_arrival(running):
    assert [running.got(peer, Roster)[0].rank for peer in "abcs"] == [0, 1, 2, 0]
    assert running.got("s", Roster)[0].local_sizes == (1, 2)


def test_it_says_who_is_missing_and_gives_up():
    job = Job(machines=3, servers=2)
    job.worker("a", 1, 1, 2)
    job.server("s")
    job.event(TickEvent(), now=11)
    missing = "workers 0 and 2 (DMLC_WORKER_ID); local rank 0 of worker 1; 1 of 2 servers (DMLC_NUM_SERVER)"
    assert job.warnings == [f"waiting for {missing}"] and not job.exit
    job.event(TickEvent(), now=300)
    assert isinstance(job.exit.error, SetupError) and missing in job.got("s", Abort)[0].text


@pytest.mark.parametrize(
    "second, words",
    [
        ({"machine": 0, "host": "twin"}, ["host0", "twin", "both claim DMLC_WORKER_ID=0"]),
        ({"machine": 1, "counts": (8, 1)}, ["host1", "DMLC_NUM_WORKER=8, but the scheduler has 2"]),
        ({"machine": 1, "counts": (2, 3)}, ["DMLC_NUM_SERVER=3, but the scheduler has 1"]),
        ({"machine": 0, "local_rank": 1, "local_size": 2}, ["disagree on BYTEPS_LOCAL_SIZE"]),
    ],
)
def test_a_conflict_reaches_everyone_even_those_who_come_later(second, words):
    job = Job()
    job.worker("a", 0)
    job.worker("b", **second)
    assert not job.exit
    job.server("s")
    assert all(word in job.got(peer, Abort)[0].text for peer in "abs" for word in words)
    assert isinstance(job.exit.error, SetupError)


def test_strangers_do_not_disturb_a_running_job(running):
    running.worker("late", 0, host="twin")
    running.say("stranger", Abort("PsrtError", "stop"))
    running.event(PeerLostEvent("late"))
    assert running.got("late", Abort) and not running.got("a", Abort) and not running.exit


def test_a_barrier_opens_for_the_last_rank_only(running):
    for peer in "abb":
        running.say(peer, Barrier(0))
    assert not running.got("a", Barrier)
    running.say("c", Barrier(0))
    assert [running.got(peer, Barrier) for peer in "abcs"] == [[Barrier(0)]] * 3 + [[]]


def test_a_death_is_named_to_all(running):
    running.event(PeerLostEvent("c"))
    assert all("rank 2 (worker 1 on host1" in running.got(peer, Abort)[0].text for peer in "abs")
    assert isinstance(running.exit.error, PeerLostError)


def test_local_rank_0_leaves_last_and_servers_follow_the_workers(running):
    running.say("b", Goodbye())
    running.say("a", Goodbye())
    running.event(PeerLostEvent("a"))
    assert [bool(running.got(peer, Goodbye)) for peer in "abs"] == [True, False, False]
    running.say("c", Goodbye())
    assert all(running.got(peer, Goodbye) for peer in "bcs") and running.exit == Exit(None)


def waiting(seconds, round=4, ranks=()):
    return Waiting((Stall("w", round, "", ranks, seconds, 1800.0, (0,)),))


def test_a_late_rank_is_named_in_a_warning_and_then_an_error(running):
    running.say("c", waiting(59.0), now=59)
    running.say("a", waiting(60.0), now=60)
    running.say("a", waiting(61.0), now=61)
    assert running.got("a", Notice) == [Notice("rank 0 has waited 60 s for rank 1 to submit 'w'")]
    running.say("a", waiting(1800.0), now=1800)
    assert isinstance(running.exit.error, PeerTimeoutError)


def test_waiting_for_a_rank_that_has_left_fails_only_if_it_never_submitted(running):
    running.say("c", Leave((RoundCount("w", 5),)))
    running.say("a", waiting(1.0, round=4))
    running.say("a", waiting(1.0, round=5, ranks=(0, 1)))
    assert not running.exit
    running.say("a", waiting(1.0, round=5))
    assert "rank 2 (worker 1 on host1, pid 1) finished without submitting 'w'" in str(running.exit.error)


def confirm_epoch(job):
    for server in list(job.state.members.servers):
        job.say(server.peer, Rostered(job.state.members.epoch))


def test_a_server_waits_until_the_one_before_it_has_its_residuals(running):
    running.server("first", port=100), running.server("second", port=101)
    assert "first" in running.inbox and "second" not in running.inbox
    confirm_epoch(running)
    assert len(running.inbox["second"][0].servers) == len(running.inbox["first"][0].servers) + 1


def test_members_that_have_gone_leave_nothing_behind(running):
    sizes = []
    for number in range(100, 140):
        running.server(f"s{number}", port=number)
        running.say(f"s{number}", Progress())
        running.event(PeerLostEvent(f"s{number}"))
        confirm_epoch(running)
        sizes.append(len(snapshot.dump(running.state)))
    assert running.exit is None and sizes[-1] == sizes[0]
