"""The other half of scripts/checks.py."""

import json
import re

from processes import SCRIPTS


def checks_in(name):
    return re.findall(r"^def (check_\w+)\(", (SCRIPTS / name).read_text(), re.MULTILINE)


class Verdicts:
    def __init__(self, folder, size, output):
        self.output = output
        paths = [folder / f"{rank}.json" for rank in range(size)]
        self.by_rank = [json.loads(path.read_text()) if path.exists() else {} for path in paths]

    def assert_passed(self, check):
        for rank, verdicts in enumerate(self.by_rank):
            assert verdicts.get(check) == "passed", f"rank {rank}: {verdicts.get(check) or self.output}"
