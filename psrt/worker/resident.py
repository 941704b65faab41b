"""The seam for tensors that stay in a device's memory. psrt/cuda fills it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from psrt._native import Kind, TaskQueues


class Resident(Protocol):
    """A source and a target on a device: of one tensor, or of a bucket's tensors end to end."""

    def fields(self) -> tuple["Resident", int, int, Kind, bool, TaskQueues]:
        """Itself, the two addresses, their dtype, whether the device has kernels, and the queues.

        The core puts the device's tasks in those. csrc/core/worker/operation.h has the kinds.
        """

    def share_fields(self) -> tuple[int, NDArray[np.int64]] | None:
        """If the machine's ranks have reduced a bucket: the address of this rank's share, and each tensor's offset."""
