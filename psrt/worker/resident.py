"""The seam for tensors that stay in a device's memory. psrt/cuda fills it."""

from collections.abc import Callable
from typing import Protocol

from psrt._native import Kind, Task
from psrt.errors import PsrtError


class TaskOwner(Protocol):
    """Any thread may call it."""

    on_failure: Callable[[], None] | None  # runs once the job has failed, to end collectives that await a dead peer

    def task_done(self, task: Task) -> None: ...

    def fail_job(self, error: PsrtError) -> None: ...


class Resident(Protocol):
    """A source and a target on a device: of one tensor, or of a bucket's tensors end to end."""

    def fields(self) -> tuple["Resident", int, int, int, Kind]:
        """Itself, 32 bits that differ among a machine's devices, the two addresses, and their dtype."""

    def run(self, task: Task, owner: TaskOwner) -> None:
        """Starts a task whose first tensor is here, and returns at once. csrc/core/worker/operation.h has the kinds."""
