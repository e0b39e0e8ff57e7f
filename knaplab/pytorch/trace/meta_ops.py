"""Run operators on shape-only tensors. Small ones, such as token ids, keep their data."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knaplab.pytorch.costs import has_opaque_results
from knaplab.pytorch.private.shape_only import NeedsData, ShapeOnly, TensorLayout, layout_of

_MOST_REAL_BYTES = 32 * 2**20
FEW_ELEMENTS = 1024

aten = torch.ops.aten


class _Result(NamedTuple):
    """A tensor that an operator returns, and the input that it is or that it views, if any."""

    layout: TensorLayout
    source: int | None
    is_source: bool


def storage_of(tensor: Tensor) -> Any:
    return tensor.storage_ if isinstance(tensor, ShapeOnly) else tensor.untyped_storage()


def described(value: Any, tensors: list[Tensor]) -> Any:
    """Arguments with each tensor replaced by its layout, and added to ``tensors``."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.layout_ if isinstance(value, ShapeOnly) else layout_of(value)
    if isinstance(value, list | tuple):
        return tuple(described(each, tensors) for each in value)
    return value


def without_offsets(value: Any) -> Any:
    """Described arguments, with each tensor at the start of its storage."""
    if isinstance(value, TensorLayout):
        return value._replace(offset=0)
    return tuple(map(without_offsets, value)) if type(value) is tuple else value


class MetaOps:
    """Computes results' layouts on the meta device, once for each operator and input layout.

    With ``most_real`` it serves a real pass that lacks the memory for its largest results. Only
    those of more bytes are then shape-only, and what is computed from them is zeros.

    Passes of one step can share their ``results``.
    """

    def __init__(
        self,
        home: torch.device,
        most_real: float | None = None,
        results: dict[Any, Any] | None = None,
    ) -> None:
        self._home, self.most_real, self.largest_real = home, most_real, 0
        self._results: dict[Any, Any] = {} if results is None else results
        # By identity, the real storages that were written to from shape-only tensors.
        self._stale: dict[int, weakref.ref[Any]] = {}

    def run(self, key: Any, tensors: list[Tensor], writes: list[Tensor], call: Any) -> Any:
        """``key`` is the operator and its described arguments. ``call`` runs it for real."""
        is_real = all(map(self._has_data, tensors))
        try:
            results = self._results_of(key, tensors)
        except (RuntimeError, NotImplementedError, NeedsData) as error:
            if not is_real:
                raise NeedsData(str(key[0])) from error
            return call()
        made = (result.layout for result in _flat(results) if result.source is None)
        if is_real and all(
            self._may_be_real(each, is_mask=_is_mask(key[0], each, tensors)) for each in made
        ):
            return call()
        if self.most_real is None:
            storages = (storage_of(tensor) for tensor in writes if type(tensor) is not ShapeOnly)
            self._stale |= {id(storage): weakref.ref(storage) for storage in storages}
        return self._built(results, tensors)

    def blank(self, layout: TensorLayout) -> Tensor:
        """A tensor whose values are not known."""
        is_real = self.most_real is not None and self._may_be_real(layout)
        return layout.zeros() if is_real else ShapeOnly(layout)

    def _may_be_real(self, layout: TensorLayout, *, is_mask: bool = False) -> bool:
        size = layout.storage_elements * layout.dtype.itemsize
        if self.most_real is None and layout.dtype.is_floating_point and not is_mask:
            return layout.storage_elements <= FEW_ELEMENTS
        if size > (_MOST_REAL_BYTES if self.most_real is None else self.most_real):
            return False
        self.largest_real = max(self.largest_real, size)
        return True

    def _results_of(self, key: Any, tensors: list[Tensor]) -> Any:
        """The cached layouts of the results. Offsets matter only to operators that make views."""
        if key in self._results:
            return self._results[key]
        if (general := (without_offsets(key),)) in self._results:
            return self._results[general]
        results = self._on_meta(key[0], key[1], key[2], described(tensors, []))
        self._results[key] = results
        if all(each.source is None or each.is_source for each in _flat(results)):
            self._results[general] = results
        return results

    def _has_data(self, tensor: Tensor) -> bool:
        stale = self._stale.get(id(storage_of(tensor)))
        return type(tensor) is not ShapeOnly and (stale is None or stale() is None)

    def _built(self, result: Any, tensors: list[Tensor]) -> Any:
        if isinstance(result, _Result):
            if result.source is None:
                return self.blank(result.layout)
            source = tensors[result.source]
            return source if result.is_source else ShapeOnly(result.layout, storage_of(source))
        if isinstance(result, list | tuple):
            return type(result)(self._built(each, tensors) for each in result)
        return result

    def _on_meta(
        self, operator: Any, args: Any, kwargs: Any, layouts: tuple[TensorLayout, ...]
    ) -> Any:
        """Run an operator on meta tensors. It takes layouts, as its closures would keep tensors."""
        if torch.Tag.data_dependent_output in operator.tags or has_opaque_results(operator):
            raise NeedsData
        if operator is aten._grouped_mm.default and layouts[0].dtype != torch.bfloat16:
            # The meta device knows this product in bfloat16 only. Its shape is the same.
            narrow = [a._replace(dtype=torch.bfloat16) for a in args[:2]] + list(args[2:])
            result = self._on_meta(operator, tuple(narrow), kwargs, tuple(narrow[:2]))
            return result._replace(layout=result.layout._replace(dtype=layouts[0].dtype))
        inputs: list[Tensor] = []

        def made(value: Any) -> Any:
            if isinstance(value, TensorLayout):
                inputs.append(value.zeros("meta"))
                return inputs[-1]
            return list(map(made, value)) if isinstance(value, tuple) else value

        positional, named = made(args), {name: made(value) for name, value in kwargs}
        devices = [each.device for each in sorted(layouts, key=lambda each: not each.shape)]
        device = torch.device(named.get("device") or (devices[0] if devices else "cpu"))
        device = self._home if device.type == "meta" else device
        if "device" in named:
            named |= {"device": "meta"} | dict.fromkeys(named.keys() & {"pin_memory"}, False)

        def kept(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return type(value)(map(kept, value)) if isinstance(value, list | tuple) else value
            layout, storage = layout_of(value)._replace(device=device), value.untyped_storage()
            source = next((n for n, t in enumerate(inputs) if t.untyped_storage() is storage), None)
            is_source = source is not None and value is inputs[source]
            if is_source and layout.shape != layouts[source or 0].shape:
                raise NeedsData  # A shape-only tensor cannot be reshaped in place.
            return _Result(layout, source, is_source)

        return kept(operator(*positional, **named))


def _is_mask(operator: Any, result: TensorLayout, real_inputs: list[Tensor]) -> bool:
    """Models make their default mask from ones, often in floats, and read it or count along it."""
    is_like = any(t.is_floating_point() and t.shape == result.shape for t in real_inputs)
    return operator is aten.ones.default or (is_like and len(result.shape) == 2)


def _flat(result: Any) -> list[_Result]:
    if isinstance(result, _Result):
        return [result]
    return (
        [each for part in result for each in _flat(part)]
        if isinstance(result, list | tuple)
        else []
    )
