"""What runs in a script's process before torch does. It stands apart from psrt, and imports next to nothing.

torch calls `after_torch_import` in every process that imports it, and fails if that does.
"""

import importlib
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


def _callbacks_for(package: str) -> list[object]:
    if not (is_active() and os.environ.get("PSRT_PACE")):
        return []
    return [importlib.import_module("psrt.integrations.lightning").merging_callback(package)]


def lightning_callbacks() -> list[object]:
    """Each Lightning package calls one of these two for every Trainer."""
    return _callbacks_for("lightning.pytorch")


def pytorch_lightning_callbacks() -> list[object]:
    return _callbacks_for("pytorch_lightning")
