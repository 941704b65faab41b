"""Which features go together. The combination test and the table in docs/combinations.md both come from here.

`python tests/support/combinations.py` rewrites that table.
"""

import itertools
import random
from pathlib import Path
from typing import NamedTuple

MANUAL = Path(__file__).parents[2] / "docs/combinations.md"
TABLE_START = "| | "

# Each feature's choices with their names in the manual. The first is the plain one.
FEATURES = {
    "attach": {
        "optimizer": "`DistributedOptimizer`",
        "ddp": "psrt's DDP",
        "hook": "`register_hook`",
        "cross_barrier": "`CrossBarrier`",
        "adopted": "`psrt exec`, integrations",
    },
    "sharded": {False: None, True: "a sharded model"},
    "pace": {
        None: None,
        "first_k": "`FirstK`",
        "async": "`Async`",
        "local_steps": "`LocalSteps`",
        "streaming": "streaming",
        "quorum": "a quorum",
        "auto_pace": '`pace="auto"`',
    },
    "codec": {
        "none": "no compression",
        "fp16": "casts, as `fp16`",
        "rotate": "quantizers, as `rotate`",
        "thc": "`thc`",
        "onebit": "signs, as `onebit`",
        "topk": "sparsifiers, as `topk`",
        "powersgd": "`powersgd`",
        "auto": "`auto`",
        "object": "a compressor object",
    },
    "parameters": {None: None, "unused": "unused parameters", "frozen": "frozen ones", "sparse": "sparse gradients"},
    "accumulation": {False: None, True: "accumulation"},
    "clipping": {False: None, True: "clipping"},
    "scaler": {False: None, True: "a loss scaler"},
    "join": {False: None, True: "uneven batches"},
    "resume": {False: None, True: "checkpoint and resume"},
    "server_death": {False: None, True: "a server's death"},
    "worker_death": {False: None, True: "a worker's death"},
    "newcomer": {False: None, True: "a newcomer"},
    "scheduler_death": {False: None, True: "the scheduler's death"},
}
PLAIN = {feature: next(iter(choices)) for feature, choices in FEATURES.items()}
STREAMING = ("streaming", "quorum", "auto_pace")
LOCAL = ("local_steps", *STREAMING)
PACES = ("first_k", "async", *LOCAL)
ON_MODELS = ("ddp", "hook", "adopted")


class Refusal(NamedTuple):
    choices: dict  # by feature: any of these
    error: str
    reason: str

    def covers(self, case):
        return all(case.get(feature) in choices for feature, choices in self.choices.items())

    def cases(self):
        for chosen in itertools.product(*self.choices.values()):
            yield {**PLAIN, **dict(zip(self.choices, chosen, strict=True))}


_FIXED_RANKS = "join() needs a fixed set of ranks"
_IN_STEP = ("local_steps", "streaming", "auto_pace")
REFUSALS = [
    Refusal(
        {"attach": ON_MODELS, "pace": ("first_k", "async", "quorum")},
        "same number of steps",
        "Under DDP and HSDP every rank takes the same number of steps. Give these paces to `DistributedOptimizer`, "
        "with the bare model.",
    ),
    Refusal(
        {"attach": ("cross_barrier",), "pace": PACES},
        "distributed already",
        "An optimizer has one wrapper, and `CrossBarrier` takes no pace.",
    ),
    Refusal(
        {"attach": ("ddp",), "sharded": (True,)},
        "takes the place of DDP",
        "`fully_shard` takes the place of DDP. Use `register_hook`, or an optimizer wrapper.",
    ),
    Refusal(
        {"sharded": (True,), "pace": ("first_k", "async")},
        "needs the whole model",
        "These need the whole model on every rank.",
    ),
    Refusal(
        {"attach": ("hook", "adopted"), "sharded": (True,), "parameters": ("sparse",)},
        "FSDP cannot reduce sparse gradients",
        "",
    ),
    Refusal(
        {"sharded": (True,), "parameters": ("sparse",)},
        "'SparseCPU' backend",
        "FSDP has no sparse gradients. With an optimizer wrapper, it is torch that raises, in backward.",
    ),
    Refusal(
        {"pace": ("async",), "codec": ("thc", "powersgd")},
        "several rounds of all workers",
        "These codecs take several rounds of all workers.",
    ),
    Refusal(
        {"pace": ("first_k", "async"), "codec": ("auto",)},
        "needs a named codec",
        '`auto` is for lockstep, `LocalSteps` and `pace="auto"`.',
    ),
    Refusal({"pace": PACES, "codec": ("object",)}, "not as a compressor object", "A pace takes a spec."),
    Refusal(
        {"attach": ("hook",), "sharded": (False,), "newcomer": (True,)},
        "cannot enter a job that is running",
        "torch's DDP is tied to the ranks that built it. The newcomer is refused, and the job goes on.",
    ),
    Refusal(
        {"attach": ("ddp", "hook"), "sharded": (False,), "join": (True,), "worker_death": (True,)},
        _FIXED_RANKS,
        "DDP's `join()` needs a fixed set of ranks, so it is refused where workers may die or arrive.",
    ),
    Refusal({"attach": ("ddp",), "join": (True,), "newcomer": (True,)}, _FIXED_RANKS, ""),
    Refusal(
        {"attach": ("ddp", "hook"), "pace": _IN_STEP, "worker_death": (True,)},
        "a fixed set of ranks",
        "A pace on the model needs a fixed set of ranks. Where workers may die or arrive, give it to "
        "`DistributedOptimizer`.",
    ),
    Refusal({"attach": ("ddp", "hook"), "pace": _IN_STEP, "newcomer": (True,)}, "a fixed set of ranks", ""),
    Refusal(
        {"attach": ("adopted",), "worker_death": (True,)},
        "a fixed set of ranks",
        "The script's own process group dies with any rank, so `PSRT_MIN_WORKERS` is refused. Let torchrun restart it.",
    ),
    Refusal({"attach": ("adopted",), "newcomer": (True,)}, "a fixed set of ranks", ""),
]


def is_refused(case):
    return any(refusal.covers(case) for refusal in REFUSALS)


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def allowed_pairs():
    choices = [(feature, choice) for feature, choices in FEATURES.items() for choice in choices]
    return [(a, b) for a, b in itertools.combinations(choices, 2) if a[0] != b[0] and not is_refused(dict([a, b]))]


def covering_cases(seed=0):
    """Few cases that hold every pair that is not refused."""
    chance, left, cases = random.Random(seed), allowed_pairs(), []
    left.sort(key=lambda pair: list(dict(pair)) != ["pace", "codec"])  # the most numerous, and each needs a case
    while left:
        tries = (
            {**{f: chance.choice(list(c)) for f, c in FEATURES.items()}, **dict(left[0])} for _ in itertools.count()
        )
        allowed, wanted = (case for case in tries if not is_refused(case)), set(left)
        cases.append(max(itertools.islice(allowed, 30), key=lambda case: len(pairs_in(case) & wanted)))
        covered = pairs_in(cases[-1])
        left = [pair for pair in left if pair not in covered]
    return cases


def name_of(case):
    chosen = (feature if choice is True else choice for feature, choice in case.items() if choice != PLAIN.get(feature))
    return "-".join(chosen) or "plain"


def table():
    columns = [(f, choice, name) for f in ("attach", "sharded", "pace") for choice, name in FEATURES[f].items() if name]
    rows = [(f, choice, name) for f in list(FEATURES)[1:] for choice, name in FEATURES[f].items() if name]
    explained = [refusal for refusal in REFUSALS if refusal.reason]

    def cell(case):
        case = {"sharded": False, **case}
        for number, refusal in enumerate(explained, 1):
            if refusal.covers(case):
                return f"no ({number})"
            if "newcomer" in case and refusal.covers({**case, "worker_death": True}) and is_refused(case):
                return f"no ({number})"
            if {"join", "pace"} & set(case) & set(refusal.choices) and refusal.covers({**case, "worker_death": True}):
                return f"yes, but ({number})"
        return "yes"

    lines = [TABLE_START + " | ".join(name for *_, name in columns) + " |", "|---" * (len(columns) + 1) + "|"]
    for feature, choice, name in rows:
        cells = ["" if other == feature else cell({other: its, feature: choice}) for other, its, _ in columns]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{n}. {refusal.reason}" for n, refusal in enumerate(explained, 1))]) + "\n"


def manual():
    return MANUAL.read_text().partition(TABLE_START)[0] + table()


if __name__ == "__main__":
    MANUAL.write_text(manual())
