"""The other half of scripts/checks.py."""

import json
import re
import unittest

from processes import SCRIPTS, Cluster


def checks_in(name):
    return re.findall(r"^def (check_\w+)\(", (SCRIPTS / name).read_text(), re.MULTILINE)


class Verdicts:
    def __init__(self, folder, size, output, job_failed=False):
        self.output, self.job_failed, self._shown = output, job_failed, False
        paths = [folder / f"{rank}.json" for rank in range(size)]
        self.by_rank = [json.loads(path.read_text()) if path.exists() else {} for path in paths]

    def assert_passed(self, check):
        if not self.job_failed and all(verdicts.get(check, "").startswith("skipped") for verdicts in self.by_rank):
            raise unittest.SkipTest(self.by_rank[0][check])
        for rank, verdicts in enumerate(self.by_rank):
            assert verdicts.get(check) == "passed", f"rank {rank}: {verdicts.get(check) or self._output_once()}"
        assert not self.job_failed, self._output_once()

    def _output_once(self):
        """A failed job fails all its checks, and a copy of its output for each would bury every other failure."""
        shown, self._shown = self._shown, True
        return "the job failed: see its first check" if shown else self.output[-6000:]


def on_machines_of_2_and_1(folder, command, **variables):
    with Cluster(folder, servers=2, PSRT_TIMEOUT=60, **variables) as cluster:
        cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2), cluster.worker(1, command, DMLC_NODE_HOST="127.0.0.2")
        cluster.start("server"), cluster.start("server", DMLC_NODE_HOST="127.0.0.3"), cluster.start("scheduler")
        codes = [role.wait(250) for role in cluster.roles]
        return Verdicts(folder, 3, "".join(role.output for role in cluster.roles), any(codes))
