"""Hosts as clusters have them: names, service addresses, several interfaces, and containers' limits."""

import pytest
from processes import BIN, Cluster, Role, eventually, run, script

from benchmarks import network

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not network.available(), reason="needs root and iproute2")]
ONCE = script("engine_loop.py", 3)


def assert_all_finish(roles):
    assert not any(role.wait() for role in roles), [role.output for role in roles]
    assert sum("running as rank" in role.output for role in roles) == 2


def test_a_scheduler_name_that_is_loopback_at_home_and_unknown_elsewhere_at_first(tmp_path):
    with network.shaped_hosts(2, None) as hosts, Cluster(tmp_path, servers=2, DMLC_PS_ROOT_URI="head") as job:
        tables = [tmp_path / "hosts0", tmp_path / "hosts1"]
        tables[0].write_text("127.0.1.1 head\n")
        tables[1].write_text("")
        for index, role in [(0, "scheduler"), (0, "server"), (0, "worker"), (1, "server"), (1, "worker")]:
            own_table = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tables[index]]
            variables = {**job.variables, "DMLC_ROLE": role, "DMLC_WORKER_ID": index}
            command = hosts[index].command(*own_table, BIN / "bpslaunch", *ONCE)
            job.roles.append(Role(command, variables, tmp_path / f"{role}{index}.log"))
        eventually(lambda: "cannot resolve DMLC_PS_ROOT_URI='head'" in job.roles[-1].output)
        tables[1].write_text(f"{hosts[0].address} head\n")
        assert_all_finish(job.roles)


def test_a_service_address_and_hosts_whose_first_interface_leads_nowhere(tmp_path):
    service = "10.77.0.200"
    with network.shaped_hosts(2, None) as hosts, Cluster(tmp_path, servers=2, DMLC_PS_ROOT_URI=service) as job:
        scheduler = job.start("scheduler", host=hosts[0])
        eventually(lambda: "is not an address of this host" in scheduler.output)
        run(hosts[0].command("ip", "address", "add", f"{service}/32", "dev", network.INTERFACE))
        for machine, host in enumerate(hosts):
            run(host.command("ip", "link", "add", "docker0", "up", "type", "bridge"))
            run(host.command("ip", "address", "add", "172.17.0.1/16", "dev", "docker0"))
            job.start("server", host=host), job.worker(machine, ONCE, host=host)
        assert_all_finish(job.roles)


def test_shared_memory_needs_no_room_in_dev_shm():
    tiny = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4k,ro tmpfs /dev/shm && exec "$@"', "sh"]
    done = run([*tiny, BIN / "psrt", "run", "--local-size", "2", "--", *ONCE], BYTEPS_LOG_LEVEL="info")
    assert done.stdout.count("running as rank") == done.stderr.count("by shared memory") == 4


def test_a_server_in_another_container_is_reached_by_tcp(tmp_path):
    with Cluster(tmp_path) as job:
        container = ["unshare", "--pid", "--kill-child", "--mount-proc", BIN / "bpslaunch"]
        job.roles.append(Role(container, {**job.variables, "DMLC_ROLE": "server"}, tmp_path / "server.log"))
        job.start("scheduler"), job.worker(0, ONCE), job.worker(1, ONCE)
        assert_all_finish(job.roles)
        assert "rank 1 of 2, 0 shared" in job.roles[-1].output
