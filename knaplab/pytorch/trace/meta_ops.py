"""Run operators on shape-only tensors. Small tensors, such as token ids and masks, keep their data.

`GpuKernels` also picks the operators that a GPU would. Autograd cannot run on CUDA tensors without
a GPU, but CUDA's operators can be traced on shape-only tensors that claim to be on the CPU.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from knaplab.peak.fit.question import EVERYWHERE, IF_GROUPED
from knaplab.pytorch.costs import has_opaque_results
from knaplab.pytorch.private.shape_only import NeedsData, ShapeOnly, TensorLayout, layout_of

_MOST_REAL_BYTES = 32 * 2**20
FEW_ELEMENTS = 1024
# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {"pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum", "softplus"}
_IN_FLOAT32 |= {"softmax", "log_softmax", "layer_norm", "group_norm"}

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
    """

    def __init__(self, home: torch.device, most_real: float | None = None) -> None:
        self._home, self.most_real, self.largest_real = home, most_real, 0
        self._results: dict[Any, Any] = {}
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
        if is_real and all(map(self._may_be_real, made)):
            return call()
        if self.most_real is None:
            storages = (storage_of(tensor) for tensor in writes if type(tensor) is not ShapeOnly)
            self._stale |= {id(storage): weakref.ref(storage) for storage in storages}
        return self._built(results, tensors)

    def blank(self, layout: TensorLayout) -> Tensor:
        """A tensor whose values are not known."""
        is_real = self.most_real is not None and self._may_be_real(layout)
        return layout.zeros() if is_real else ShapeOnly(layout)

    def _may_be_real(self, layout: TensorLayout) -> bool:
        size = layout.storage_elements * layout.dtype.itemsize
        if self.most_real is None and layout.dtype.is_floating_point:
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


def _flat(result: Any) -> list[_Result]:
    if isinstance(result, _Result):
        return [result]
    return (
        [each for part in result for each in _flat(part)]
        if isinstance(result, list | tuple)
        else []
    )


class GpuKernels(TorchFunctionMode):
    """Replaces calls by the operators that a GPU would run. For ``unfused``, see `Variant`."""

    def __init__(self, unfused: str) -> None:
        self._unfused = unfused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _attention(self._unfused, *args, **kwargs)
        if func is Tensor.backward:  # Tiles run again in there. An edge lets this mode stay on.
            with self:
                edge = torch.autograd.graph.get_gradient_edge(args[0])
                return torch.autograd.backward([edge], [torch.ones_like(args[0])])
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        is_widened = getattr(func, "__name__", "") in _IN_FLOAT32 and torch.is_autocast_enabled(
            "cpu"
        )
        if is_widened and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = (args[0].float(), *args[1:])
        return func(*args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A GPU's dropout, whose mask takes one byte an element."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


def _attention(
    unfused: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (
            each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value)
        )
    with torch.autocast("cpu", enabled=False):
        copies = query.shape[1] // key.shape[1]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(attn_mask, 0)
        if unfused == EVERYWHERE or (unfused == IF_GROUPED and copies > 1):
            return aten._scaled_dot_product_attention_math(
                query,
                key,
                value,
                attn_mask,
                dropout_p,
                is_causal,
                scale=scale,
                enable_gqa=enable_gqa,
            )[0]
        if attn_mask is None and query.element_size() == 2 and query.shape[-1] <= 256:
            flash = aten._scaled_dot_product_flash_attention
            return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if copies > 1:
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
        if attn_mask is not None:
            attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]
