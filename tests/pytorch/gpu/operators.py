"""Operators that only CUDA has, or whose memory differs there."""

import threading
from functools import partial

import torch

from tests.pytorch.gpu.allocator import uncounted

aten = torch.ops.aten
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_REDUCTIONS = (aten.sum.dim_IntList, aten.linalg_vector_norm.default)


def register(library, card):
    cublas = _Cublas(card)
    for name in _PRODUCTS:
        library.impl(name, partial(cublas.product, name), "CPU")
        for overload in ("dtype", "dtype_out"):
            library.impl(f"{name}.{overload}", partial(cublas.with_out_dtype, name), "CPU")
    for operator in _REDUCTIONS:
        kernel = partial(_without_a_copy, torch.library.get_kernel(operator, "CPU"))
        library.impl(operator, kernel, "CPU", with_keyset=True)
    library.impl("dropout", _dropout, "AutogradCPU")
    library.impl("native_dropout", _fused_dropout, "CPU")


class _Cublas:
    """Products, summed in float32. A thread's first one allocates a workspace, which stays."""

    def __init__(self, card):
        self._card, self._workspaces = card, {}

    def product(self, name, *tensors, dtype=None, out=None, **factors):
        if len({each.dtype for each in tensors[-2:]}) > 1:
            raise RuntimeError("expected mat1 and mat2 to have the same dtype")
        if self._card.workspace and (thread := threading.get_ident()) not in self._workspaces:
            self._workspaces[thread] = torch.empty(self._card.workspace, dtype=torch.uint8)
        first, second = tensors[-2:]
        if out is None:
            out = first.new_empty((*first.shape[:-1], second.shape[-1]), dtype=dtype)
        with uncounted(), torch._C._DisableAutocast():
            wide = [each.float() if _is_half(each) else each for each in tensors]
            exact = wide[-1].new_empty(out.shape)
            return out.copy_(getattr(torch, name)(*wide, **factors, out=exact))

    def with_out_dtype(self, name, *args, **kwargs):
        *tensors, dtype = args
        if dtype not in (tensors[-1].dtype, *[torch.float32] * _is_half(tensors[-1])):
            raise RuntimeError("out_dtype must be the inputs' dtype, or float32 for 16-bit inputs")
        return self.product(name, *tensors, dtype=dtype, **kwargs)


def _is_half(tensor):
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _without_a_copy(kernel, keys, tensor, *args, **kwargs):
    """CUDA widens 16-bit numbers as it reads them, where the CPU first copies them all."""
    if not _is_half(tensor):
        return kernel.call_boxed(keys, tensor, *args, **kwargs)
    with uncounted():
        result = kernel.call_boxed(keys, tensor, *args, **kwargs)
    return result.clone()


def _dropout(tensor, share, is_training):
    if is_training and 0 < share < 1 and tensor.numel():
        return torch.native_dropout(tensor, share, True)[0]
    return tensor * 0 if is_training and share == 1 else tensor


def _fused_dropout(tensor, share, is_training):
    result, mask = torch.empty_like(tensor), torch.empty_like(tensor, dtype=torch.bool)
    share = 0.0 if is_training is False else share
    with uncounted():
        mask.bernoulli_(1 - share)
        return result.copy_(tensor * mask * (share < 1 and 1 / (1 - share))), mask
