"""The seam for tensors that stay in a device's memory. psrt/cuda fills it."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from psrt._native import Kind, Task, TaskQueues
from psrt.errors import PsrtError


class TaskOwner(Protocol):
    """Any thread may call it."""

    on_failure: Callable[[], None] | None  # runs once the job has failed, to end collectives that await a dead peer

    def task_done(self, task: Task) -> None: ...

    def fail_job(self, error: PsrtError) -> None: ...


class Resident(Protocol):
    """A source and a target on a device: of one tensor, or of a bucket's tensors end to end."""

    def fields(self) -> tuple["Resident", int, int, Kind, bool, TaskQueues]:
        """Itself, the two addresses, their dtype, whether the device has kernels, and the queues.

        The core puts the device's tasks in those. csrc/core/worker/operation.h has the kinds.
        """

    def share_fields(self) -> tuple[int, NDArray[np.int64]] | None:
        """If the machine's ranks have reduced a bucket: the address of this rank's share, and each tensor's offset."""
