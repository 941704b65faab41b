"""FSDP2 over all ranks."""

import pytest
from processes import Cluster, Role, psrt_run, script
from relay import Relay
from test_failover import digests, finish, progresses
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=["2+1", pytest.param("2x2", marks=pytest.mark.long), pytest.param("3x1", marks=pytest.mark.long)],
)
def job(request):
    def start(folder):
        command = script("full_sharding_checks.py", folder)
        if request.param == "2+1":
            return on_machines_of_2_and_1(folder, command, GLOO_SOCKET_IFNAME="lo")
        machines, ranks = map(int, request.param.split("x"))
        done = psrt_run(command, machines, machines, ranks, check=False, PSRT_TIMEOUT=60)
        return Verdicts(folder, machines * ranks, done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("full_sharding_checks.py"))
def test_full_sharding(job, check):
    job.assert_passed(check)


def test_a_dropped_connection_and_a_servers_death_change_no_bit(tmp_path):
    command = script("sharded_survivor.py", tmp_path)
    with Cluster(tmp_path, servers=2, BYTEPS_ENABLE_IPC=0) as cluster, Relay.beside_port_of_own("127.0.0.9") as relay:
        addresses = "127.0.0.1", "127.0.0.9"  # each machine has a server
        workers = [cluster.worker(machine, command, DMLC_NODE_HOST=host) for machine, host in enumerate(addresses)]
        victim, scheduler = cluster.start("server"), cluster.start("scheduler")
        variables = {**cluster.variables, "DMLC_ROLE": "server", "DMLC_PORT": relay.port}
        cluster.roles.append(relayed := Role(script("relayed_server.py"), variables, tmp_path / "server"))
        progresses(workers, 90)
        for fault in (relay.drop_connections, relay.drop_connections, victim.process.kill, relay.drop_connections):
            fault()
            progresses(workers)
        finish(tmp_path, [*workers, scheduler, relayed])
    assert "has reconnected to server" in scheduler.output
    (calm := tmp_path / "calm").mkdir()
    with Cluster(calm, STEPS=len(digests(workers[0]))) as cluster:
        undisturbed = [cluster.worker(machine, script("sharded_survivor.py", calm)) for machine in range(2)]
        roles = [*undisturbed, cluster.start("server"), cluster.start("scheduler")]
        assert [role.wait() for role in roles] == [0] * 4
    assert list(map(digests, workers)) == list(map(digests, undisturbed))
