"""What runs in a script's process before torch does. It stands apart from psrt, and imports next to nothing.

torch calls `after_torch_import` in every process that imports it, and fails if that does.
"""

import os
import sys

VARIABLE = "PSRT_EXEC"
OUTCOMES = "_PSRT_OUTCOMES"  # names a socket, which each process tells once it has said what became of its model

exit_code: object = None  # of the script's `sys.exit`, which no exit handler is told


def is_active() -> bool:
    return os.environ.get(VARIABLE, "").strip("'\" ").lower() not in ("", "0", "false", "no", "off")


def after_torch_import() -> None:
    if is_active() and "psrt.torch" not in sys.modules:  # or that is what imports torch
        __import__("psrt.torch")
