"""Kernels like Triton's: they take a tensor's address, and no operator shows what they do there."""

import ctypes

import torch

from tests.pytorch.gpu.allocator import uncounted


def launch(kernel, *args, **kwargs):
    """Call a function that writes in place. No mode sees it, and no version counter moves."""
    addresses = [each.data_ptr() if isinstance(each, torch.Tensor) else None for each in args]
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        uncounted(),
    ):
        kernel(*map(_at, addresses, args), **kwargs)


def _at(address, like):
    if address is None or not like.numel():
        return like
    steps = ((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = (ctypes.c_char * ((1 + sum(steps)) * like.element_size())).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


class Triton:
    """A kernel that is launched as ``kernel[grid](...)``, from a function that does its work."""

    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *args, enable_fp_fusion=True, **kwargs):
        launch(self._function, *args, **kwargs)


def rope_in_place(query, key, cos, sin, *_, **__):
    """Llama's ``apply_rotary_pos_emb`` as Liger has it: it overwrites the projections' results."""
    return _Rope.apply(query, key, cos, sin)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, cos, sin):
        ctx.save_for_backward(cos, sin)
        return _turned(query, cos, sin, 1), _turned(key, cos, sin, 1)

    @staticmethod
    def backward(ctx, *gradients):
        cos, sin = ctx.saved_tensors
        return *(_turned(each, cos, sin, -1) for each in gradients), None, None


def _turned(heads, cos, sin, sign):
    rows = heads.transpose(1, 2).contiguous()
    launch(_turn, rows, cos, sin, sign)
    return rows.transpose(1, 2)


def _turn(rows, cos, sin, sign):
    first, second = rows.chunk(2, -1)
    rows.copy_(rows * cos[:, :, None] + torch.cat([-second, first], -1) * sign * sin[:, :, None])
