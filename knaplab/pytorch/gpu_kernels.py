"""The operators that a GPU would run, for tracing with no GPU.

Autograd cannot run on CUDA tensors without a GPU, but CUDA's operators can be traced on tensors
that have no data and claim to be on the CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from knaplab.peak.fit.question import EVERYWHERE, IF_GROUPED, NOWHERE

# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {"pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum", "softplus"}
_IN_FLOAT32 |= {"softmax", "log_softmax", "layer_norm", "group_norm"}
_REPLACED = {"scaled_dot_product_attention", "multi_head_attention_forward", "dropout"}

aten = torch.ops.aten
switches: Any = torch.backends.cuda  # What `sdpa_kernel` sets.


class GpuKernels(TorchFunctionMode):
    """Replaces calls by the operators that a GPU would run. For ``unfused``, see `Variant`."""

    def __init__(self, unfused: str) -> None:
        self._unfused = unfused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name_of(func) == "scaled_dot_product_attention":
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


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).removesuffix(".default")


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
        copies = query.shape[1] // key.shape[1] if query.ndim == 4 else 1
        has_flash = attn_mask is None and query.element_size() == 2 and query.shape[-1] <= 256
        has_flash = (
            has_flash and query.shape[-1] == value.shape[-1] and switches.flash_sdp_enabled()
        )
        is_fused = query.ndim == 4 and (has_flash or switches.mem_efficient_sdp_enabled())
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(attn_mask, 0)
        if not is_fused or unfused == EVERYWHERE or (unfused == IF_GROUPED and copies > 1):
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
        if has_flash:
            flash = aten._scaled_dot_product_flash_attention
            return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if copies > 1:
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
        if attn_mask is not None:
            attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class _WithMultiHead(GpuKernels):
    """Also enters `torch.nn.MultiheadAttention`, which only PyTorch 2.13 and later allow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.multi_head_attention_forward:
            return super().__torch_function__(func, types, args, kwargs)
        with self:
            return torch.overrides.redispatch_function(func, types, args, kwargs or {})


@contextmanager
def with_gpu_kernels(module: fx.GraphModule) -> Iterator[None]:
    """Make one of Dynamo's graphs call the operators of a recent GPU, for a while.

    A copy of the graph would lose which of its inputs are parameters.
    """
    with ExitStack() as stack:
        for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
            stack.callback(part.recompile)
            for node in part.graph.nodes:
                is_method = node.op == "call_method"
                name = node.target if is_method else _name_of(node.target)
                if name in _REPLACED | _IN_FLOAT32:
                    stack.callback(_retarget, node, node.op, node.target)
                    function = getattr(Tensor, name) if is_method else node.target
                    _retarget(node, "call_function", _on_a_gpu(function))
            part.recompile()
        yield


def _retarget(node: fx.Node, op: str, target: Any) -> None:
    node.op, node.target = op, target


def _on_a_gpu(function: Any) -> Any:
    def on_a_gpu(*args: Any, **kwargs: Any) -> Any:
        first = next(iter((*args, *kwargs.values())))
        # Only flash attention takes grouped heads, and it needs 16 bits.
        is_wide = isinstance(first, Tensor) and first.element_size() > 2
        lacks_flash = is_wide and not torch.is_autocast_enabled("cpu")
        with _WithMultiHead(IF_GROUPED if lacks_flash else NOWHERE):
            return function(*args, **kwargs)

    return on_a_gpu
