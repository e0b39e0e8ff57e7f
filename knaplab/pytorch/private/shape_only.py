"""Tensors with a shape and a device but no data: ours, and the compiler's fake tensors.

An eager step is traced on `ShapeOnly` tensors. Fake tensors are several times slower, and
libraries take another path when they see one, as transformers does for its masks.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["NeedsData", "ShapeOnly", "Storage", "TensorLayout", "TorchDispatchMode", "layout_of"]


class NeedsData(Exception):
    """Something depends on values that a shape-only tensor does not have."""


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def storage_elements(self) -> int:
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return self.offset + (0 if 0 in self.shape else 1 + sum(steps))

    def zeros(self, device: torch.device | str | None = None) -> Tensor:
        """A tensor like this one. Zero is a valid index into anything."""
        flat = torch.zeros(self.storage_elements, dtype=self.dtype, device=device or self.device)
        return flat.as_strided(self.shape, self.stride, self.offset)


def layout_of(tensor: Tensor) -> TensorLayout:
    offset = int(tensor.storage_offset())
    return TensorLayout(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device)


class Storage:
    """Stands for the memory that views share. It is collected when the last of them is."""

    def __init__(self, size: int) -> None:
        self._size = size

    def nbytes(self) -> int:
        return self._size


class ShapeOnly(Tensor):
    """A tensor without data. Only a dispatch mode can compute with one."""

    layout_: TensorLayout
    storage_: Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, layout: TensorLayout, storage: Storage | None = None) -> "ShapeOnly":
        shape, stride, offset, dtype, device = layout
        tensor: ShapeOnly = Tensor._make_wrapper_subclass(
            cls, shape, stride, offset, dtype=dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # For kernels that are written in C++.
        tensor.layout_ = layout
        tensor.storage_ = storage or Storage(layout.storage_elements * dtype.itemsize)
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        """bitsandbytes casts a bias by giving it new ``data``."""
        super().__setattr__(name, value)
        if name == "data" and isinstance(value, ShapeOnly):
            self.layout_, self.storage_ = value.layout_, value.storage_

    def tolist(self) -> Any:
        raise NeedsData("tolist")

    def data_ptr(self) -> int:
        """Refuse, since a kernel such as Triton's would follow a null pointer."""
        raise NeedsData("a kernel that reads its address")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} was given a tensor without data, which a hook or the model kept from "
            "knaplab's trace. Reset what holds it after planning, or add the hook afterwards."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShapeOnly({self.layout_.shape}, {self.dtype})"


def fake_mode() -> FakeTensorMode:
    """A mode in which tensors have a shape and a device, but no data."""
    # Otherwise a kernel that asks for a tensor's address is given a null pointer.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True)


def real_tensors() -> AbstractContextManager[Any]:
    """Suspend the fake-tensor mode in which the compiler runs."""
    return unset_fake_temporarily()


def is_about_data(error: Exception) -> bool:
    """Whether an error says that code read the values of a fake tensor."""
    return isinstance(error, DataDependentOutputException | DynamicOutputShapeException)
