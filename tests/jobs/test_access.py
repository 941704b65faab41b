"""Who may connect to a job, and what strangers can do to it."""

import itertools
import json
import sys

import psutil
import pytest
from processes import BIN, Cluster, psrt_run, run, script
from relay import Relay
from test_failover import digests, finish, progresses, start

from psrt import SetupError, _native
from psrt.config import Config
from psrt.protocol import wire
from psrt.protocol.messages import Admitted, Attached, Barrier, Challenge, Hello, Knock, Proof, Register
from psrt.protocol.numbering import Numbering
from psrt.protocol.object_messages import Alive
from psrt.protocol.progress import StatusRequest
from psrt.protocol.succession import Locate
from psrt.transport.access import Gate, Handshake
from psrt.transport.client_connection import ClientConnection

TOKEN = "correct horse battery staple"


def ask(port, message, **settings):
    with ClientConnection(Config(**settings), f"tcp://127.0.0.1:{port}", "the service", 20) as outsider:
        header = message if isinstance(message, bytes) else wire.pack(message)
        outsider.socket.send_multipart(_native.frames_of(header, b"", settings.get("encrypts", False)))
        return outsider.receive(20)[0]


@pytest.fixture(scope="module", params=[False, True], ids=["token", "encrypted"])
def job(request, tmp_path_factory):
    """It runs while the tests knock, and must end well afterwards."""
    folder = tmp_path_factory.mktemp("job")
    with (
        Cluster(
            folder, PSRT_TOKEN=TOKEN, PSRT_ENCRYPT=int(request.param), BYTEPS_LOG_LEVEL="trace", CODECS="none"
        ) as cluster,
        Relay(("127.0.0.1", cluster.port)) as relay,
    ):
        workers = [
            cluster.worker(m, script("survivor.py", folder), DMLC_PS_ROOT_PORT=relay.port, BYTEPS_LOG_LEVEL="info")
            for m in range(2)
        ]
        server, _ = cluster.start("server", BYTEPS_LOG_LEVEL="info"), cluster.start("scheduler")
        progresses(workers, 90)
        listening = psutil.Process(server.process.pid).net_connections()
        cluster.ports = [cluster.port, *(entry.laddr.port for entry in listening if entry.status == psutil.CONN_LISTEN)]
        cluster.encrypts, cluster.relay = request.param, relay
        yield cluster
        progresses(workers)
        finish(folder, cluster.roles[:4])
        assert digests(workers[0]) == digests(workers[1])
        assert not any(TOKEN in role.output for role in cluster.roles)


def test_the_token_never_crosses_the_wire_and_with_encryption_nothing_does(job):
    assert len(job.relay.seen) > 500 and TOKEN.encode() not in job.relay.seen
    assert (b"worker" in job.relay.seen) != job.encrypts


def test_only_holders_may_join_push_or_read_status(job):
    assert len(ask(job.port, StatusRequest(), token=TOKEN, encrypts=job.encrypts).members) == 3
    for port in job.ports:
        for message in (StatusRequest(), Register("server", 2, 1, "h", 1, "h"), Hello("", 0, False), Attached()):
            with pytest.raises(SetupError, match="PSRT_ENCRYPT" if job.encrypts else "needs the job's PSRT_TOKEN"):
                ask(port, message)
        if not job.encrypts:
            with pytest.raises(SetupError, match="another PSRT_TOKEN"):
                ask(port, StatusRequest(), token="a guess")


def test_a_worker_with_another_token_is_told_so(job):
    stranger = job.worker(0, script("engine_loop.py", 1), PSRT_TOKEN="a guess", PSRT_START_TIMEOUT=3)
    assert stranger.wait() == 1 and "PSRT_TOKEN" in stranger.output and stranger.output.count("\n") == 1


def test_garbage_oversized_and_misplaced_messages_are_refused_with_a_reason(job):
    for port in job.ports:
        for message, cause in [
            (b"\xc1garbage", "malformed"),
            (bytes(wire.MAX_HEADER_BYTES + 1), "exceeds the limit"),
            (b"\x92\x63\x00", "protocol version 99"),
            (Barrier(0), "no member|not a member"),
            (Hello("another job", 0, False), "no member|not a member"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                ask(port, message, token=TOKEN, encrypts=job.encrypts)
    of_another_job = job.start("server", DMLC_NUM_WORKER=7)
    assert of_another_job.wait() == 1 and "so it is of another job" in of_another_job.output


def test_a_job_without_a_token_closes_when_it_starts(tmp_path):
    with Cluster(tmp_path, CODECS="none") as cluster:
        workers, (server,), _ = start(cluster, servers=1)
        listening = psutil.Process(server.process.pid).net_connections()
        ports = [cluster.port, *(entry.laddr.port for entry in listening if entry.status == psutil.CONN_LISTEN)]
        for port, message in itertools.product(ports, (StatusRequest(), Locate(), Alive())):
            with pytest.raises(SetupError, match="no PSRT_TOKEN, so it closed"):
                ask(port, message)
        status = json.loads(run([BIN / "psrt", "status", "--json", f"localhost:{cluster.port}"]).stdout)
        with pytest.raises(RuntimeError, match="not a member"):
            ask(ports[1], Hello(status["job"], 0, False, connection=5))
        for late in (cluster.start("server"), cluster.start("server", PSRT_TOKEN="its own")):
            assert late.wait() == 1 and "no PSRT_TOKEN" in late.output and late.output.count("\n") == 1
        progresses(workers)
        finish(tmp_path, cluster.roles[:4])
        assert len(status["members"]) == 3 and "has joined" not in workers[0].output


def test_a_proof_serves_only_the_connection_that_it_was_made_for():
    gate, sent = Gate(TOKEN, "the service"), []
    handshake = Handshake(TOKEN, "the service", sent.append, lambda: None)
    handshake.consumes(gate.answer(b"holder", Knock()))
    assert isinstance(sent[-1], Proof) and not isinstance(gate.answer(b"listener", sent[-1]), Admitted)
    assert gate.answer(b"listener", Barrier(0)) is not None
    handshake.consumes(gate.answer(b"holder", sent[-1]))
    assert handshake.done and gate.answer(b"holder", Barrier(0)) is None


def test_a_service_without_the_token_cannot_pose_as_the_scheduler():
    handshake = Handshake(TOKEN, "the service", lambda _: None, lambda: None)
    handshake.consumes(Challenge(b"anything"))
    with pytest.raises(SetupError, match="does not hold"):
        handshake.consumes(Admitted(bytes(32)))


@pytest.mark.slow
def test_psrt_run_makes_a_token_and_keeps_it_off_command_lines():
    program = "import os, psutil; t = os.environ['PSRT_TOKEN']; me = psutil.Process().parent(); print(len(t), any(t in ' '.join(p.cmdline()) for p in [me, *me.children()]))"  # noqa: E501
    assert psrt_run([sys.executable, "-c", program], workers=1).stdout == "[rank 0] 64 False\n"
    assert TOKEN not in run([BIN / "psrt", "doctor"], check=False, PSRT_TOKEN=TOKEN).stdout


def test_lost_control_messages_come_again_in_order():
    sender, receiver = Numbering(), Numbering()
    frames = [sender.numbered(bytes([index])) for index in range(4)]
    assert [receiver.accepts(number) for _, number in (frames[0], frames[2], frames[0])] == [True, False, False]
    assert receiver.lacks(sender.ping())
    again = sender.on_ping(receiver.ping(missing=True))
    assert [frame for frame, number in again if receiver.accepts(number)] == [b"\1", b"\2", b"\3"]
    assert sender.on_ping(receiver.ping()) == [] and not sender.unconfirmed()
