"""Tensors as the plain bytes that the engine works on."""

import torch

from psrt import _native
from psrt.torch import _compat


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a tensor that `on_host` returned."""
    # `Tensor.numpy()` would do, but it forbids resizing the storage ever after, and FSDP resizes.
    size = tensor.nbytes
    return _native.borrow(tensor.data_ptr(), size, tensor.untyped_storage()) if size else memoryview(bytearray())


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are its bytes, in order, in host memory."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def check_dense(tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise TypeError("expected a dense tensor that holds values, not a sparse, quantized, nested or meta one")
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        return check_dense(tensor.trigger_wait())
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own: pass the local tensor")
    return tensor.detach() if tensor.requires_grad else tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory where that is plain, and otherwise a plain copy."""
    tensor = check_dense(tensor)
    return tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg().cpu().contiguous()


def write_back(host: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Brings `tensor` up to date with `host`, unless they are one memory."""
    if host.data_ptr() != tensor.data_ptr() or not is_plain(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(host.view(tensor.shape))
    return tensor


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def in_layout_of(parameter: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient to have its parameter's strides."""
    if mean.is_sparse or (parameter.is_contiguous() and not _compat.is_dtensor(parameter)):
        return mean
    gradient = torch.empty_like(parameter)
    _compat.local_part(gradient).copy_(mean)
    return gradient
