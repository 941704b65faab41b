"""torch calls this in every process that imports it, and fails if it does. So it stands apart from the package psrt."""

import importlib
import os


def after_torch_import() -> None:
    if os.environ.get("_PSRT_EXEC"):
        importlib.import_module("psrt.torch")
