import importlib.util
import json
import os
import re
import signal
import sys

import pytest
from processes import BIN, Cluster, Role, eventually, is_gone, psrt_run, run, script

from psrt import SetupError
from psrt.launch.output import Relay, Terminal
from psrt.launch.workers import SHIM_FOLDER, command_line

ONE_MACHINE = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "BYTEPS_LOCAL_SIZE": 2}
LAUNCHERS = {
    "bpslaunch": ([BIN / "bpslaunch"], ONE_MACHINE, "worker 0.1"),
    "psrt run": ([BIN / "psrt", "run", "--workers", "1", "--local-size", "2", "--"], {}, "rank 1"),
}


@pytest.fixture(params=LAUNCHERS.values(), ids=LAUNCHERS)
def launcher(request):
    return request.param


def python(code):
    return [
        sys.executable,
        "-c",
        f"import json, os, signal, subprocess, sys, time\nrank = int(os.environ['BYTEPS_LOCAL_RANK'])\n{code}",
    ]


def test_arguments_arrive_as_typed_and_output_is_tagged(launcher):
    prefix, variables, tag = launcher
    arguments = ["two words", "$HOME", "it's", "; echo x", "", "--workers", "--", "é*"]
    done = run(
        [*prefix, *python("print(json.dumps(sys.argv[1:])); sys.stderr.write('no newline')"), *arguments], **variables
    )
    assert f"[{tag}] {json.dumps(arguments)}" in done.stdout.splitlines()
    assert f"[{tag}] no newline" in done.stderr.splitlines()


@pytest.mark.parametrize("ending, code", [("sys.exit(7)", 7), ("os.kill(os.getpid(), signal.SIGKILL)", 137)])
def test_a_failed_child_stops_its_siblings_and_gives_the_exit_code(launcher, ending, code):
    prefix, variables, tag = launcher
    program = f"print(subprocess.Popen(['sleep', '99']).pid)\nif rank: {ending}\ntime.sleep(99)"
    done = run([*prefix, *python(program)], check=False, **variables)
    assert done.returncode == code and f"psrt: {tag} " in done.stderr
    grandchildren = [int(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(grandchildren) == 2
    eventually(lambda: all(map(is_gone, grandchildren)), 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_are_forwarded(launcher, number, tmp_path):
    prefix, variables, _ = launcher
    program = f"signal.signal({number}, lambda *_: sys.exit(print('saved') or 5)); print('ready'); time.sleep(99)"
    role = Role([*prefix, *python(program)], variables, tmp_path / "log")
    eventually(lambda: role.output.count("ready") == 2)
    role.process.send_signal(number)
    assert role.wait() == 5 and role.output.count("saved") == 2


def test_children_do_not_outlive_a_killed_launcher(launcher, tmp_path):
    prefix, variables, _ = launcher
    role = Role([*prefix, *python("print(os.getpid()); time.sleep(99)")], variables, tmp_path / "log")
    eventually(lambda: role.output.count("\n") == 2)
    role.process.kill()
    role.wait()
    eventually(lambda: all(is_gone(int(line.split()[-1])) for line in role.output.splitlines()), 5)


@pytest.mark.parametrize("command, code, words", [([], 1, "no command"), (["no-such-program"], 127, "cannot run")])
def test_a_command_that_cannot_start_gets_one_line(launcher, command, code, words):
    prefix, variables, _ = launcher
    done = run([*prefix, *command], check=False, **variables)
    assert done.returncode == code and words in done.stderr and done.stderr.count("\n") == 1


def test_a_command_in_one_string_is_split_but_not_expanded():
    assert "] a  b $HOME" in run([BIN / "bpslaunch", "echo 'a  b' $HOME"], **ONE_MACHINE).stdout


def test_lines_stay_whole_and_progress_bars_redraw():
    reader, writer = os.pipe()
    terminal = Terminal()
    first, second = Relay(terminal, "a", writer), Relay(terminal, "b", writer)
    for relay, data in [(first, b"one"), (second, b"two\n"), (first, b"\n"), (first, b"\r10%\r20%")]:
        relay.feed(data, now=0)
    first.flush()
    second.feed(b"three\n", now=0)
    os.close(writer)
    with os.fdopen(reader, "rb") as output:
        assert output.read() == b"[b] two\n[a] one\n\r[a] 10%\r[a] 20%\n[b] three\n"


@pytest.mark.parametrize(
    "text", ["cd src && python a.py", "python a.py | tee log", "a; b", "a $(b)", "A=1 python a.py"]
)
def test_shell_syntax_in_one_string_gets_the_command_that_would_work(text):
    with pytest.raises(SetupError, match=re.escape(f"sh -c '{text}'")):
        command_line([text])


def test_quoted_shell_syntax_is_text():
    assert command_line(["""python -c 'a; b' "c|d" e\\&f --lr=1\n"""]) == [
        "python",
        "-c",
        "a; b",
        "c|d",
        "e&f",
        "--lr=1",
    ]


def test_psrt_run_sets_torchruns_variables_and_keeps_the_users_path():
    command = ["sh", "-c", "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE ${PYTHONPATH#*:}"]
    lines = sorted(psrt_run(command, local_size=2, PYTHONPATH="mine").stdout.splitlines())
    assert lines == [f"[rank {rank}] {rank} 4 {rank % 2} 2 mine" for rank in range(4)]


def test_a_byteps_job_runs_unchanged(tmp_path):
    assert not importlib.util.find_spec("byteps")
    with Cluster(tmp_path) as cluster:
        for role in ("scheduler", "server"):
            variables = {**cluster.variables, "DMLC_ROLE": role, "PYTHONPATH": SHIM_FOLDER}
            cluster.roles.append(Role([sys.executable, "-c", "import byteps.server"], variables, tmp_path / role))
        workers = [cluster.worker(machine, script("byteps_user.py")) for machine in range(2)]
        assert [role.wait() for role in cluster.roles] == [0] * 4, workers[0].output
    assert all("gradient 1.0, total 2.0, size 2" in worker.output for worker in workers)


def test_byteps_server_refuses_the_worker_role():
    done = run([BIN / "bpslaunch", *python("import byteps.server")], check=False, **ONE_MACHINE)
    assert done.returncode == 1 and "psrt: error: DMLC_ROLE is worker" in done.stderr


def test_the_byteps_package_is_importable_under_the_launchers(launcher):
    prefix, variables, tag = launcher
    done = run([*prefix, *python("import byteps; print(byteps.__path__[0])")], **variables)
    assert f"[{tag}] {SHIM_FOLDER}/byteps" in done.stdout.splitlines()
