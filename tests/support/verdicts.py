"""The other half of scripts/checks.py."""

import ast
import contextlib
import json
import tempfile
import unittest
from pathlib import Path

import psutil
from processes import SCRIPTS, Cluster, eventually


def checks_in(name):
    functions = [
        node.name for node in ast.parse((SCRIPTS / name).read_text()).body if isinstance(node, ast.FunctionDef)
    ]
    return [function for function in functions if function.startswith("check_")]


class Verdicts:
    """Of one job. If it failed, that counts against the last check that it began, and any that it did not begin."""

    def __init__(self, folder, size, output, job_failed=False):
        self.folder, self.output, self.job_failed, self._shown = folder, output, job_failed, False
        paths = [folder / f"{rank}.verdicts" for rank in range(size)]
        self.by_rank = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
        self.begun = []
        for check in max(self.by_rank, key=len):
            self.begun.append(check)
            if not all(own.get(check, "").startswith(("passed", "skipped")) for own in self.by_rank):
                break  # a rank may have run ahead of one that started late

    def assert_passed(self, check):
        verdicts = [own.get(check, "not begun") for own in self.by_rank]
        report = "".join(f"rank {rank}: {verdict}\n" for rank, verdict in enumerate(verdicts))
        assert not self.job_failed or check in self.begun[:-1], f"{report}The job failed: {self._output_once()}"
        if all(verdict.startswith("skipped") for verdict in verdicts):
            raise unittest.SkipTest(verdicts[0])
        assert set(verdicts) == {"passed"}, report + self._output_once()

    def _output_once(self):
        """A job that cannot start fails all its checks, and its output for each would bury every other failure."""
        shown, self._shown = self._shown, True
        return "see its first check" if shown else self.output[-6000:]


class SharedJob:
    """Runs checks in one job, and after a failure the rest in another.

    `start(folder)` runs a job to its end, and returns its Verdicts.
    """

    def __init__(self, start, checks, folder):
        self._start, self.checks, self._folder, self._verdicts = start, checks, folder, {}

    def assert_passed(self, check):
        self.verdicts_of(check).assert_passed(check)

    def verdicts_of(self, check):
        while check not in self._verdicts:
            self._run([name for name in (check, *self.checks) if name not in self._verdicts])
        return self._verdicts[check]

    def _run(self, checks):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "selected").write_text(" ".join(checks))
        try:
            verdicts = self._start(folder)
        except BaseException as error:  # such as pytest's time limit, which each check would otherwise wait for
            self._verdicts |= dict.fromkeys(checks, Verdicts(folder, 1, repr(error), job_failed=True))
            raise
        self._verdicts |= dict.fromkeys(verdicts.begun or checks, verdicts)


def shared_job(request, start, **parameters):
    """For a fixture: a job of each `check` of the selected tests that use the fixture and have these parameters."""
    if hasattr(request, "param"):
        parameters[request.fixturename] = request.param
    tests = [
        item.callspec.params
        for item in request.session.items
        if item.path == request.path and request.fixturename in item.fixturenames and hasattr(item, "callspec")
    ]
    checks = [test["check"] for test in tests if "check" in test and parameters.items() <= test.items()]
    return SharedJob(start, checks, request.getfixturevalue("tmp_path_factory").mktemp("job"))


def verdicts_at_the_end(cluster, size):
    """Waits for every role, or ends them all when one fails."""

    def codes():
        return [role.process.poll() for role in cluster.roles]

    eventually(lambda: any(codes()) or None not in codes(), 280)
    for role in cluster.roles:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in role.descendants():
                process.kill()
    return Verdicts(cluster.folder, size, "".join(role.output for role in cluster.roles), any(codes()))


def on_machines_of_2_and_1(folder, command, **variables):
    with Cluster(folder, servers=2, PSRT_TIMEOUT=60, **variables) as cluster:
        cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2), cluster.worker(1, command, DMLC_NODE_HOST="127.0.0.2")
        cluster.start("server"), cluster.start("server", DMLC_NODE_HOST="127.0.0.3"), cluster.start("scheduler")
        return verdicts_at_the_end(cluster, 3)
