"""Other projects' daemons, set up from nothing in a test's folder, on loopback or on test hosts."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
from pathlib import Path

from processes import Role, eventually, free_port, run


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


@contextlib.contextmanager
def _running(command, log, **variables):
    role = Role(command, variables, log)
    try:
        yield role
    finally:
        role.process.terminate()
        role.wait()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def sshd(folder):
    """Yields the port, and an ssh command that trusts this server alone and reads no configuration of the user's."""
    port = free_port()
    for key in ("host", "user"):
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key])
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"AllowUsers {getpass.getuser()}\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"StrictModes no\nUsePAM yes\nPidFile none\nSetEnv HOME={folder}\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
        "KexAlgorithms curve25519-sha256\n"  # the default costs a tenth of a second for each connection
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # the service manager's job, where there is one
    with _running([program("sshd"), "-De", "-f", folder / "sshd_config"], folder / "sshd.log"):
        eventually(lambda: _accepts(port), 20)
        yield port, shlex.join(["ssh", "-F", str(folder / "ssh_config")])


@contextlib.contextmanager
def slurm(folder, hosts):
    """Yields the variables for Slurm's commands, which must run on one of the hosts. Nodes are named by address."""
    lines = [
        f"ClusterName=test\nSlurmctldHost={socket.gethostname().split('.')[0]}({hosts[0].address})\nSlurmUser=root",
        "AuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none",
        "MpiDefault=none\nMailProg=/bin/true\nSlurmdParameters=config_overrides\nSelectType=select/cons_tres",
        f"StateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/%n\nReturnToService=2",
        f"SlurmctldPidFile={folder}/slurmctld.pid\nSlurmdPidFile={folder}/%n.pid",
        "SchedulerParameters=batch_sched_delay=0",
        *(f"NodeName={host.address} NodeAddr={host.address} NodeHostname={host.namespace} CPUs=4" for host in hosts),
        "PartitionName=all Nodes=ALL Default=YES",
    ]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused; detection fails where none is mounted
    variables = {"SLURM_CONF": folder / "slurm.conf"}
    with contextlib.ExitStack() as daemons:
        daemons.enter_context(_running(hosts[0].command(program("slurmctld"), "-D"), folder / "head.log", **variables))
        for host in hosts:
            command = host.command(program("slurmd"), "-D", "-N", host.address)
            daemons.enter_context(_running(command, folder / f"{host.address}.log", **variables))
        states = hosts[0].command("sinfo", "--noheader", "--Node", "--format=%t")
        eventually(lambda: run(states, check=False, **variables).stdout.split() == ["idle"] * len(hosts), 40)
        yield variables
