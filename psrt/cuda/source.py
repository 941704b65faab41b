"""The kernels' source, and its compilation, which needs CuPy but no GPU."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from psrt import _native

# With these the GPU rounds as the CPU does. CuPy's RawModule would add -ftz=true, so NVRTC is called directly.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def kernel_source() -> str:
    """One text, with each header in place of its first #include."""
    seen: set[Path] = set()

    def expanded(path: Path) -> str:
        if (path := Path(os.path.normpath(path))) in seen:
            return ""
        seen.add(path)
        text = path.read_text().replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda match: expanded(path.parent / match[1]), text, flags=re.MULTILINE)

    return expanded(Path(_native.__file__).parent / "csrc/cuda/kernels.cu")


def translated(source: str, target: str) -> bytes:
    """Machine code for a target such as "sm_80", or PTX for one such as "compute_80"."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "psrt.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"-arch={target}"))
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def compiled(architecture: str) -> bytes:
    """For a compute capability such as "80". Kept beside CuPy's own kernels, since it takes seconds."""
    from cupy.cuda import nvrtc

    source = kernel_source()
    key = hashlib.blake2b(repr((source, OPTIONS, nvrtc.getVersion())).encode(), digest_size=16).hexdigest()
    path = Path(os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache").expanduser()
    path /= f"psrt-{key}-sm_{architecture}.cubin"
    with contextlib.suppress(OSError):
        digest, _, image = path.read_bytes().partition(b"\n")
        if digest == _digest(image):
            return image
    image = translated(source, f"sm_{architecture}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(image) + b"\n" + image)
        os.replace(file.name, path)
    return image


def _digest(image: bytes) -> bytes:
    return hashlib.blake2b(image).hexdigest().encode()
