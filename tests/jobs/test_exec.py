"""psrt exec and psrt.integrations: scripts that do not mention psrt, or do so in one line."""

import json
import re
import signal
import sys

import pytest
from processes import BIN, SCRIPTS, Cluster, Role, eventually, free_port, run
from verdicts import checks_in, shared_job, verdicts_at_the_end

from benchmarks import network, unchanged

EXEC = [BIN / "psrt", "exec"]
on_test_hosts = pytest.mark.skipif(not network.available(), reason="needs root and iproute2")
SHOW = "import json, sys, sibling; print(json.dumps([sys.argv[1:], __name__, 'torch' in sys.modules])); sys.exit(7)"


@pytest.mark.parametrize("way", ["sub dir/train.py", "-m train", "python sub dir/train.py", "-- sub dir/train.py"])
def test_arguments_and_the_exit_code_pass_through(tmp_path, way):
    (folder := tmp_path / "sub dir").mkdir()
    (folder / "train.py").write_text(SHOW), (folder / "sibling.py").touch()
    arguments = ["--compression", "mine", "-m", "--", "--help", "a b", "$HOME", ""]
    words = re.split(r"(?<!sub) ", way)
    done = run([*EXEC, "--compression=topk", *words, *arguments], False, folder if "-m" in words else tmp_path)
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (7, [arguments, "__main__", False], "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_reach_the_script(tmp_path, number):
    handler = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9)); signal.signal(2, signal.default_int_handler)"
    (tmp_path / "a.py").write_text(f"import signal, sys, time; {handler}; print('ready', flush=True); time.sleep(60)")
    role = Role([*EXEC, tmp_path / "a.py"], {}, tmp_path / "log")
    eventually(lambda: "ready" in role.output)
    role.process.send_signal(number)
    assert role.wait() == (9 if number == signal.SIGUSR1 else -number)


@pytest.mark.parametrize(
    "arguments, variables, error",
    [
        ([], {}, "nothing to run"),
        (["trian.py"], {}, "no script 'trian.py'$"),
        (["-m", "trian"], {}, "no module 'trian'"),
        (["sh", "train.sh"], {}, "not a Python script"),
        (["--compression", "rotat", __file__], {}, "--compression.*rotat"),
        ([__file__], {"PSRT_MIN_WORKERS": 1}, "fixed set of ranks"),
    ],
)
def test_a_mistake_gets_one_line(arguments, variables, error):
    done = run([*EXEC, *arguments], check=False, **variables)
    assert done.returncode == 1 and re.fullmatch(f"psrt: error: .*{error}.*\n", done.stderr)


def test_it_says_when_it_found_nothing(tmp_path):
    (tmp_path / "a.py").touch()
    assert "found nothing to attach to" in run([*EXEC, tmp_path / "a.py"]).stderr


@pytest.mark.slow
def test_it_says_so_at_the_first_step_and_once(tmp_path):
    steps = "optimizer = torch.optim.SGD([torch.zeros(1)]); optimizer.step(); optimizer.step()"
    (tmp_path / "a.py").write_text(f"import sys, torch; {steps}; print('end', file=sys.stderr)")
    assert re.fullmatch("psrt: found nothing to attach to.*\nend\n", run([*EXEC, tmp_path / "a.py"]).stderr)


@pytest.mark.slow
def test_ranks_that_the_script_starts_are_attached():
    said = run([*EXEC, SCRIPTS / "spawning.py", str(free_port())]).stderr
    assert "attached to DistributedDataParallel(Linear)" in said and "found nothing" not in said


@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        command = [*map(str, EXEC), "--compression=topk:ratio=0.1", str(SCRIPTS / "adoption_checks.py"), str(folder)]
        with Cluster(folder, PSRT_TIMEOUT=60, PSRT_REPLICA_CHECK="error", BYTEPS_LOCAL_SIZE=2) as cluster:
            cluster.worker(0, command), cluster.worker(1, command), cluster.start("server"), cluster.start("scheduler")
            return verdicts_at_the_end(cluster, 4)

    return shared_job(request, start)


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_in("adoption_checks.py"))
def test_adoption(job, check):
    job.assert_passed(check)


@pytest.mark.long
@on_test_hosts
@pytest.mark.parametrize("name", ["accelerate_loop", "lightning_fit"])
def test_a_frameworks_script_learns_on_an_eighth_of_the_bytes(name):
    """test_manual.py runs the other three scripts, and benchmarks.unchanged compares all five with Gloo."""
    outcome, dense_bytes = unchanged.run_example(name, "rotate"), 2 * 60 * 6.33e6  # hosts, steps and the model
    assert "attached to" in outcome.output and "found nothing" not in outcome.output
    assert outcome.losses == [pytest.approx(2.52, rel=0.03)] * 2 and len(set(outcome.losses)) == 1
    assert 8 * outcome.bytes_sent <= dense_bytes


def test_the_unchanged_examples_never_mention_psrt():
    scripts = [unchanged.EXAMPLES / f"{name}.py" for name in (*unchanged.SCRIPTS, "task")]
    assert not any("psrt" in script.read_text() for script in scripts)


@pytest.mark.long
@on_test_hosts
def test_auto_compresses_many_small_matrices_and_its_plan_replays(tmp_path):
    command, dense = ["-m", "psrt", "exec", SCRIPTS / "small_matrices.py"], 4 * 256 * 8 * 1024
    automatic = unchanged.run_on_hosts(command, rate=100e6, PSRT_PLAN_DIR=str(tmp_path))
    replayed = unchanged.run_on_hosts(command, PSRT_COMPRESSION=str(tmp_path / "model-0.plan.json"))
    for outcome in (automatic, replayed):
        sent = list(map(int, re.findall(r"a step sent (\d+) bytes", outcome.output)))
        assert len(sent) == 2 and 6 * max(sent) <= dense, outcome.output


@pytest.mark.slow
@on_test_hosts
@pytest.mark.parametrize("is_explicit", [False, True])
def test_trainer_and_lightning_resume_topk_bit_for_bit(tmp_path, is_explicit):
    script = [SCRIPTS / "framework_resume.py", tmp_path]
    command = [*script, "explicit"] if is_explicit else ["-m", "psrt", "exec", "--compression=topk", *script]
    output = unchanged.run_on_hosts(command).output
    assert output.count("compressing 2 of 4 gradients with topk") == 4 and "unused" not in output, output
    for framework in ("trainer", "lightning"):
        digests = re.findall(rf"with_{framework} ended with (\w+)", output)
        assert len(digests) == 4 and len(set(digests)) == 1, output


@pytest.mark.slow
def test_ranks_in_user_namespaces_of_their_own_train_as_machines_do():
    apart = ["unshare", "--user", "--map-root-user"]
    if run([*apart, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    torchrun = [BIN / "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    done = run([*torchrun, "--no-python", *apart, sys.executable, SCRIPTS / "ddp_step.py"])
    assert done.stdout.count("of 2 has the mean") == 2


def test_psrt_imports_neither_framework():
    loaded = "import sys, psrt.integrations; print({'torch', 'transformers', 'lightning'} & set(sys.modules))"
    assert run([sys.executable, "-c", loaded]).stdout == "set()\n"


def test_outside_psrt_exec_torchs_entry_point_needs_nothing_of_psrt():
    call = "import sys, psrt_autoload; psrt_autoload.after_torch_import(); print('psrt' in sys.modules)"
    assert run([sys.executable, "-c", call]).stdout == "False\n"
