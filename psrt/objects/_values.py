"""Bytes, NumPy arrays and torch tensors, to and from plain memory."""

import importlib.util
import math
import sys
from typing import Any

import numpy as np

from psrt.errors import ProtocolError
from psrt.protocol.object_messages import Form


def flatten(value: Any) -> tuple[Form, memoryview]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise TypeError("an object must be a dense tensor that holds values")
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        memory = flat.view(torch.uint8).numpy().data if value.numel() else memoryview(b"")
        return Form("torch", str(value.dtype).removeprefix("torch."), tuple(value.shape), len(memory)), memory
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"an object must be an array of numbers, not of {value.dtype}")
        array = np.ascontiguousarray(value, value.dtype.newbyteorder("="))
        return Form("numpy", array.dtype.name, value.shape, array.nbytes), array.reshape(-1).view(np.uint8).data
    if isinstance(value, bytes | bytearray | memoryview):
        memory = memoryview(bytes(value))
        return Form("bytes", "uint8", (len(memory),), len(memory)), memory
    raise TypeError(f"an object must be bytes, a NumPy array or a torch tensor, not a {type(value).__name__}")


def restore(form: Form, memory: memoryview) -> Any:
    if form.kind == "bytes":
        return bytes(memory)
    try:
        if form.kind == "torch" and ("torch" in sys.modules or importlib.util.find_spec("torch")):
            import torch

            dtype = vars(torch)[form.dtype]
            if not math.prod(form.shape):
                return torch.empty(form.shape, dtype=dtype, device="cpu")
            return torch.frombuffer(memory, dtype=dtype).view(form.shape)
        return np.frombuffer(memory, form.dtype).reshape(form.shape)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ProtocolError(f"cannot make a {form.dtype} array of shape {list(form.shape)} here: {error}") from None
