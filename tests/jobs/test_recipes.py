"""launcher/ and docker/: their own tools' checks, and what can be run of them without a cluster."""

import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from processes import BIN, Cluster, Role, eventually, free_port, is_gone, run

from psrt import _native, config

ROOT = Path(__file__).parents[2]
COMPOSE, KUBERNETES = ROOT / "docker/compose.yaml", ROOT / "launcher/kubernetes.yaml"


@pytest.mark.parametrize(
    "command",
    [
        ["shellcheck", "launcher/slurm.sbatch", ".ci/run"],
        ["kubernetes-validate", "--strict", KUBERNETES],
        ["check-jsonschema", "--builtin-schema", "vendor.compose-spec", COMPOSE],
        ["hadolint", "docker/Dockerfile"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.slow
def test_linters_accept_the_recipes(command):
    if not (program := shutil.which(command[0], path=BIN) or shutil.which(command[0])):
        pytest.skip(f"needs {command[0]}")
    run([program, *command[1:]], cwd=ROOT)


def compose_roles():
    for service in yaml.safe_load(COMPOSE.read_text())["services"].values():
        yield from [(service["environment"], service.get("command", []))] * service.get("deploy", {}).get("replicas", 1)


def kubernetes_roles():
    shared, service, *jobs = yaml.safe_load_all(KUBERNETES.read_text())
    assert service["metadata"]["name"] == shared["data"]["DMLC_PS_ROOT_URI"]
    assert service["spec"]["selector"] == jobs[0]["spec"]["template"]["metadata"]["labels"]
    for job in jobs:
        pod = job["spec"]["template"]["spec"]
        assert job["spec"]["backoffLimit"] == 2**31 - 1 and pod["restartPolicy"] == "OnFailure"
        assert pod["enableServiceLinks"] is False
        (container,) = pod["containers"]
        assert {"secretRef": {"name": "psrt-token"}} in container["envFrom"]
        for index in range(job["spec"]["parallelism"]):
            own = {entry["name"]: entry.get("value", str(index)) for entry in container["env"]}
            yield shared["data"] | own, container["command"]


@pytest.mark.parametrize("roles", [compose_roles, kubernetes_roles])
def test_a_recipe_describes_a_whole_job(roles):
    members = [config.for_launcher(variables) for variables, _ in roles()]
    ((machines, servers),) = {(member.machines, member.servers) for member in members}
    assert sorted(member.role for member in members) == ["scheduler", *["server"] * servers, *["worker"] * machines]
    assert [member.machine for member in members if member.role == "worker"] == list(range(machines))
    assert not any(config.unknown_variables(variables) for variables, _ in roles())


def test_the_images_stop_signal_kills_the_manifests_scheduler(tmp_path):
    """Ended by a signal that it can catch, it would end the job too."""
    stop = signal.Signals[re.search(r"STOPSIGNAL (\w+)", (ROOT / "docker/Dockerfile").read_text())[1]]
    variables, command = next(kubernetes_roles())
    variables |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": free_port(), "PATH": f"{BIN}:/usr/bin:/bin"}
    pod = Role(["env", "--default-signal", *command], variables, tmp_path / "log")
    eventually(lambda: any(child.net_connections() for child in pod.children()))
    scheduler = pod.child()
    try:
        pod.process.send_signal(stop)
        eventually(lambda: is_gone(scheduler.pid), 10)
    finally:
        if not is_gone(scheduler.pid):
            scheduler.kill()
    assert "told to stop" not in pod.output


def test_workers_get_more_shared_memory_than_a_containers_default():
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    assert {service["shm_size"] for name, service in services.items() if name.startswith("worker")} == {"8gb"}
    pod = list(yaml.safe_load_all(KUBERNETES.read_text()))[-1]["spec"]["template"]["spec"]
    ((mount,), (volume,)) = pod["containers"][0]["volumeMounts"], pod["volumes"]
    assert (mount["mountPath"], mount["name"], volume["emptyDir"]["medium"]) == ("/dev/shm", volume["name"], "Memory")


@pytest.mark.long
def test_the_server_images_packages_serve_the_compose_files_workers(tmp_path):
    """The native module is copied in, since test_install.py covers building it."""
    run([BIN / "pip", "wheel", "--no-deps", "--no-build-isolation", "-Cwheel.cmake=false", "-w", tmp_path, ROOT])
    (wheel,), slim = tmp_path.glob("*.whl"), tmp_path / "slim"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "psrt/launch/shim/byteps/torch.py" in names and all(name.startswith("psrt") for name in names)
    run([sys.executable, "-m", "venv", "--without-pip", slim])
    install = [BIN / "pip", "--python", slim / "bin/python", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    run([*install, "-r", ROOT / "docker/server-requirements.txt"])
    run([*install, "--no-deps", wheel])
    shutil.copy(_native.__file__, next(slim.glob("lib/*/site-packages/psrt")))
    assert "not installed: this machine can be a server" in run([slim / "bin/psrt", "doctor"]).stdout

    with Cluster(tmp_path) as cluster:
        for index, (variables, command) in enumerate(compose_roles()):
            variables = variables | {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": cluster.port}
            steps = "5"
            command = (
                [BIN / command[0], BIN / command[1], *command[2:-1], steps] if command else [slim / "bin/bpslaunch"]
            )
            cluster.roles.append(Role(command, variables, tmp_path / f"{index}.log"))
        assert [role.wait(180) for role in cluster.roles] == [0] * 5, [role.output for role in cluster.roles]
        assert "held-out loss" in cluster.roles[3].output
