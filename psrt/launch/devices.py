"""How many worker processes a machine gets."""

import re
import subprocess
from collections.abc import Mapping

from psrt.config import Config

# An index or a UUID, alone or in a CDI name such as nvidia.com/gpu=0.
_ONE_GPU = re.compile(r"([\w.-]+/[\w.-]+=)?(\d+(:\d+)?|(gpu|mig)-[\w/-]+)")


def _installed_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def local_size(settings: Config, environ: Mapping[str, str]) -> int:
    """`BYTEPS_LOCAL_SIZE`, or one process for each visible GPU, or one."""
    if "BYTEPS_LOCAL_SIZE" in settings.given:
        return settings.local_size
    for variable in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        text = environ.get(variable, "").strip().lower()
        if text in ("none", "-1") or (variable == "CUDA_VISIBLE_DEVICES" and variable in environ and not text):
            return 1
        # A container runtime may put a path or a class of devices there, which says nothing of their number.
        items = [item.strip() for item in text.split(",") if item.strip()]
        if items and all(map(_ONE_GPU.fullmatch, items)):
            return len(items)
    return max(1, _installed_gpus())
