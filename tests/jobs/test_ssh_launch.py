"""psrt launch, against a real sshd on loopback."""

import getpass
import json
import signal
import sys

import daemons
import psutil
import pytest
from processes import BIN, Role, eventually, free_port, is_gone, run, script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not daemons.program("sshd"), reason="needs OpenSSH's server")]

# Prints its own id, its launcher's and a child's.
STAY = "import os, signal, subprocess, time; {}; print('pids', os.getpid(), os.getppid(), {}); time.sleep(99)"
CHILD = "subprocess.Popen(['sleep', '99']).pid"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with daemons.sshd(tmp_path_factory.mktemp("sshd")) as found:
        yield found


@pytest.fixture
def launch(server, tmp_path):
    port, ssh = server

    def command(*arguments, lines=("", "")):
        (tmp_path / "workers").write_text("".join(f"127.0.0.1:{port} {line}\n" for line in lines))
        options = ["--ssh", ssh, "-WH", tmp_path / "workers", "--scheduler-port", str(free_port())]
        return [BIN / "psrt", "launch", *options, *arguments]

    return command


def start(launch, tmp_path, setup, lines=("", ""), **variables):
    """Returns the launcher, and the ids of all that it has started at both ends."""
    role = Role(launch("python", "-c", STAY.format(setup, CHILD), lines=lines), variables, tmp_path / "log")
    eventually(lambda: role.output.count("pids") == len(lines) and role.output.endswith("\n"))
    pids = [int(pid) for line in role.output.splitlines() if "pids" in line for pid in line.split()[-3:]]
    (sshd,) = [child for child in psutil.Process().children() if child.name() == "sshd"]
    for root in (sshd, psutil.Process(role.process.pid)):
        pids += [process.pid for process in root.children(recursive=True)]
    return role, pids


def test_a_job_runs_with_dist_launchers_flags(launch, server, tmp_path):
    (tmp_path / "servers").write_text(f"127.0.0.1:{server[0]}\n" * 2)
    flags = ["-SH", tmp_path / "servers", "--scheduler-ip", "127.0.0.1", "--scheduler-ssh-port", str(server[0])]
    flags += ["--interface", "lo", "--username", getpass.getuser(), "--env", "LENGTH:7"]
    done = run(launch(*flags, "bpslaunch", *script("engine_loop.py", 2), lines=["slots=2", ""]))
    assert sorted(line.split(",")[0] for line in done.stdout.splitlines()) == [
        "[127.0.0.1] [worker 0.0] running as rank 0 of 3",
        "[127.0.0.1] [worker 0.1] running as rank 1 of 3",
        "[127.0.0.1] [worker 1] running as rank 2 of 3",
    ]
    assert not done.stderr


def test_arguments_and_variables_stay_text_and_off_command_lines(launch, tmp_path):
    text = 'it\'s $HOME; `id` a:b=c "é"\nline two'
    program = (
        "import byteps, json, os, psutil, sys\n"
        "lines = [' '.join(process.info['cmdline'] or []) for process in psutil.process_iter(['cmdline'])]\n"
        "values = [os.environ[name] for name in ('A', 'B', 'COPIED', 'PSRT_TIMEOUT')]\n"
        "print(json.dumps([sys.argv[1:], values, os.getcwd(), sys.prefix, any(values[2] in line for line in lines)]))"
    )
    flags = ["--env", f"A:{text}", "--env", f"B={text}", "--env", "COPIED"]
    command = launch(*flags, "--", "python", "-c", program, text, "", "--env", lines=[""])
    done = run(command, cwd=tmp_path, COPIED="not for ps", PSRT_TIMEOUT=77)
    expected = [[text, "", "--env"], [text, text, "not for ps", "77"], str(tmp_path), sys.prefix, False]
    assert json.loads(done.stdout.removeprefix("[127.0.0.1] [worker 0] ")) == expected


def test_a_remote_failure_stops_the_job_and_gives_its_exit_code(launch):
    done = run(launch("sh", "-c", 'echo $$; [ "$DMLC_WORKER_ID" = 0 ] || exit 7; exec sleep 99'), check=False)
    assert done.returncode == 7 and done.stderr.endswith("psrt: worker 1 on 127.0.0.1 exited with code 7\n")
    assert [is_gone(int(line.split()[-1])) for line in done.stdout.splitlines()] == [True, True]


def test_ctrl_c_reaches_the_workers_and_leaves_nothing(launch, tmp_path):
    role, pids = start(launch, tmp_path, "signal.signal(signal.SIGINT, lambda *_: exit(print('saved') or 5))")
    role.process.send_signal(signal.SIGINT)
    assert role.wait(20) == 5 and role.output.count("saved") == 2
    eventually(lambda: all(map(is_gone, pids)), 10)


def test_a_killed_launcher_leaves_not_even_workers_that_ignore_signals(launch, tmp_path):
    role, pids = start(launch, tmp_path, "[signal.signal(n, signal.SIG_IGN) for n in (1, 2, 15)]")
    role.process.kill()
    role.wait()
    eventually(lambda: all(map(is_gone, pids)), 20)


def test_workers_stay_while_heartbeats_come_and_end_when_the_connection_goes_silent(launch, tmp_path):
    role, pids = start(launch, tmp_path, "time.sleep(4)", [""], PS_HEARTBEAT_INTERVAL=0.1, PS_HEARTBEAT_TIMEOUT=0.25)
    ssh = role.child()
    ssh.suspend()
    try:
        eventually(lambda: all(map(is_gone, pids[:3])), 20)
    finally:
        ssh.resume()
    assert role.wait() == 143 and "for 3 s, so ending" in role.output


def test_an_unknown_host_key_is_refused(launch, server, tmp_path):
    command = launch("--ssh", f"{server[1]} -oUserKnownHostsFile=/dev/null", "touch", tmp_path / "ran", lines=[""])
    done = run(command, check=False)
    assert done.returncode == 255 and "[127.0.0.1] Host key verification failed" in done.stderr
    assert "psrt: worker 0 on 127.0.0.1" in done.stderr and not (tmp_path / "ran").exists()


def test_a_host_without_psrt_says_what_to_do(launch, tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    done = run(launch("--python", tmp_path / "bare/bin/python", "true", lines=[""]), check=False)
    assert done.returncode == 1 and "--python" in done.stderr and "Traceback" not in done.stderr


def test_a_scheduler_on_loopback_is_refused_for_other_hosts(tmp_path):
    (tmp_path / "hosts").write_text("localhost\nelsewhere\n")
    done = run([BIN / "psrt", "launch", "--ssh", "false", "-WH", tmp_path / "hosts", "true"], check=False)
    assert done.returncode == 1 and "elsewhere cannot reach a scheduler at localhost" in done.stderr


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--env", "two words:1"], "must be KEY:VALUE"),
        (["--env", "NOT_SET_ANYWHERE"], "is not set here"),
        (["--env", "DMLC_NUM_WORKER:3"], "comes from the worker hostfile"),
        (["--env", "PSRT_TIMEOUT:soon"], "PSRT_TIMEOUT is 'soon'"),
        (["--scheduler-ip", "127.0.0.1:9000"], "takes no port"),
        (["-SH", "no-such-file"], "cannot read the hostfile"),
    ],
)
def test_a_mistake_gets_one_line(launch, flags, words):
    done = run(launch(*flags, "true"), check=False)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1
