"""A codec for each tensor, as it is stored and replayed."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from psrt.compression.spec import parse_spec
from psrt.config import Config
from psrt.errors import SetupError
from psrt.planner import documents
from psrt.planner.profile import require_distinct


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    elements: int
    codec: str

    def __post_init__(self) -> None:
        if not self.codec.strip():
            raise ValueError('codec is empty: write "none" for an exact tensor')
        object.__setattr__(self, "codec", parse_spec(self.codec, "codec").spec)


@dataclass(frozen=True)
class PlannedPace:
    """Plain averaging of local steps, unless it is `lockstep`."""

    steps: int
    fragments: int = 1
    delay: int = 0
    lockstep: bool = False

    def __post_init__(self) -> None:
        documents.require_positive(self, "steps", "fragments")
        if self.delay > self.steps:
            raise ValueError(f"delay is {self.delay}, but must be at most steps, which is {self.steps}")
        if self.lockstep and (self.steps, self.fragments, self.delay) != (1, 1, 0):
            raise ValueError("lockstep takes steps 1, fragments 1 and delay 0")

    def __str__(self) -> str:
        local = f"LocalSteps({self.steps}, fragments={self.fragments}, delay={self.delay})"
        return "lockstep" if self.lockstep else local


@dataclass(frozen=True)
class Plan:
    tensors: tuple[PlannedTensor, ...]
    predicted_seconds: float | None = None
    dense_seconds: float | None = None  # predicted too
    pace: PlannedPace | None = None
    min_compress_bytes: int = Config.min_compress_bytes

    def __post_init__(self) -> None:
        require_distinct(tensor.name for tensor in self.tensors)

    @property
    def codecs(self) -> dict[str, str]:
        """By tensor."""
        return {tensor.name: tensor.codec for tensor in self.tensors}

    def __str__(self) -> str:
        counts = Counter(tensor.codec for tensor in self.tensors)
        exact = counts.pop("none", 0)
        if not counts:
            return "no compression"
        return ", ".join([*(f"{count} with {codec}" for codec, count in counts.most_common()), f"{exact} exact"])

    def check_fits(self, trained: Mapping[str, int], frozen: Mapping[str, int], source: str) -> None:
        """Both give elements by name. A plan may leave a frozen tensor out."""
        planned, known = {tensor.name: tensor.elements for tensor in self.tensors}, {**frozen, **trained}
        problems = [f"the model has no tensor {name!r}" for name in planned if name not in known]
        problems += [f"the plan lacks the tensor {name!r}" for name in trained if name not in planned]
        problems += [
            f"{name!r} has {known[name]} elements in the model and {elements} in the plan"
            for name, elements in planned.items()
            if known.get(name, elements) != elements
        ]
        if problems:
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            raise SetupError(f"{source} does not fit this model: {problems[0]}{more}")

    def save(self, path: str | os.PathLike[str]) -> None:
        documents.write(self, "plan", path)


def is_plan_path(text: str) -> bool:
    return text.strip().lower().endswith(".json")


def load_plan(path: str) -> Plan:
    return documents.from_document(documents.read_json(path, "plan"), Plan, "plan", path)
