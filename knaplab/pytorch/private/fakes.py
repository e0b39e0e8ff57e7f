"""The compiler's tensors without data."""

from contextlib import AbstractContextManager
from typing import Any

from torch._functorch import config
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    unset_fake_temporarily,
)


def fake_mode() -> FakeTensorMode:
    """A mode in which tensors have a shape and a device, but no data."""
    # Otherwise a kernel that asks for a tensor's address is given a null pointer.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True)


def real_tensors() -> AbstractContextManager[Any]:
    """Leave the mode without data in which the compiler runs."""
    return unset_fake_temporarily()


def is_about_data(error: Exception) -> bool:
    """Whether an error says that code read the values of a fake tensor."""
    return isinstance(error, DataDependentOutputException | DynamicOutputShapeException)
