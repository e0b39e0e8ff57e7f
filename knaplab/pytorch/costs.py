"""What one call of an operator costs: its FLOPs, and its workspace.

The workspace is memory that it holds only while it runs, which no trace shows.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from knaplab.pytorch import gpu
from knaplab.pytorch.measuring import keeping_random_state, peak_of
from knaplab.pytorch.private.eager import named_arguments
from knaplab.pytorch.private.shape_only import TensorLayout

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_ATTN = re.compile("_flash_attn(?:_varlen)?_(forward|backward)")
# Efficient attention reads these on the host, though a trace puts them on the GPU.
_ON_THE_HOST = ("philox_seed", "philox_offset")


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Count the FLOPs of products, convolutions and attention. Other operators count as 0."""
    packet = getattr(operator, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    if packet is CPU_ATTENTION:
        return attention_flops(*(tensor.shape for tensor in args[:3]))
    if found := _FLASH_ATTN.fullmatch(name):
        return _flash_attn_flops(named_arguments(operator, args, kwargs), found[1] == "backward")
    if "grouped_mm" in name and not name.endswith("backward"):
        return 2 * math.prod(args[0].shape) * int(args[1].shape[-1])
    if name == "gemm_4bit":
        return 2 * math.prod(args[0].shape) * int(args[2][0])
    if name == "mkldnn_rnn_layer":
        return 2 * math.prod(args[0].shape[:-1]) * sum(math.prod(w.shape) for w in args[1:3])
    if packet not in flop_registry:
        return 0
    # The formulas take a product's out_dtype for a shape.
    args = [each for each in args if not isinstance(each, torch.dtype)]
    try:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    except Exception:  # FLOPs only price a choice, so a formula's fault must not stop a plan.
        return 0


def attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> int:
    """The two products of attention, from the shapes of its arguments."""
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _flash_attn_flops(arguments: dict[str, Any], is_backward: bool) -> int:
    """Its tensors have the tokens before the heads. Packed sequences all count as the longest."""
    query, key, value = (list(getattr(arguments.get(name), "shape", [])) for name in "qkv")
    if min(map(len, (query, key, value))) < 3:
        return 0
    flops = attention_flops(query, (arguments.get("max_seqlen_k") or key[-3], 0), value)
    return flops * 5 // 2 if is_backward else flops  # Its backward pass has five such products.


def peak_on_zeros(operator: Any, args: Any, kwargs: Any, device: torch.device) -> int | None:
    """The most that one call allocates, results included. Tensors are given as layouts.

    Return None where the call fails, on a singular matrix or for lack of memory.
    """
    with keeping_random_state(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            values = zero_arguments(operator, args, kwargs)
            positional, named = list(values.values())[: len(args)], {k: values[k] for k in kwargs}
            if gpu.is_gpu(device):  # A first call tunes cuDNN, and allocates for cuBLAS.
                operator(*positional, **named)
            return peak_of(lambda: operator(*positional, **named), device)
        except RuntimeError:
            return None


def zero_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    def made(value: Any, device: str | None) -> Any:
        if isinstance(value, TensorLayout):
            return value.zeros(device)
        return [made(each, device) for each in value] if isinstance(value, list | tuple) else value

    is_efficient = "efficient_attention" in str(operator)
    return {
        name: made(value, "cpu" if is_efficient and name in _ON_THE_HOST else None)
        for name, value in named_arguments(operator, args, kwargs).items()
    }


def has_opaque_results(operator: Any) -> bool:
    """Whether only the real kernel knows the size of what it keeps for the backward pass."""
    return any(word in str(operator) for word in ("rnn", "embedding_bag", "ctc_loss"))


def can_run_on_zeros(operator: Any) -> bool:
    """Whether it is safe to run an operator on zeros.

    Zeros are no distribution to draw from, and on CUDA a failed assertion ends the process.
    """
    name, is_random = str(operator), torch.Tag.nondeterministic_seeded in operator.tags
    is_safe = not is_random or any(word in name for word in ("dropout", "attention", "bernoulli"))
    return (
        name.startswith(("aten.", "prims.", "bitsandbytes."))
        and is_safe
        and "assert" not in name
        and not has_opaque_results(operator)
    )


def estimated_workspace(name: str, inputs: list[Tensor], results: int) -> int:
    """Estimate a workspace without running: the copies that kernels commonly make of inputs."""
    sizes = [math.prod(tensor.shape) * tensor.element_size() for tensor in inputs]
    if "convolution" in name or "rnn" in name:
        return sum(sizes) + results
    if name == "gemm_4bit":  # The weight, unpacked.
        return 2 * sizes[1] * inputs[0].element_size()
    if "softmax" in name or "layer_norm" in name:
        return sum(
            size for size, tensor in zip(sizes, inputs, strict=True) if not tensor.is_contiguous()
        )
    return 0


def promoted_copies(operator: Any, inputs: list[Tensor]) -> int:
    """The bytes that the CPU copies to widen a pointwise operation's inputs. A GPU needs none."""
    floats = [tensor for tensor in inputs if tensor.is_floating_point() and tensor.ndim]
    if len(floats) < 2 or torch.Tag.pointwise not in operator.tags:
        return 0
    width = max(tensor.element_size() for tensor in floats)
    return sum(
        math.prod(tensor.shape) * width for tensor in floats if tensor.element_size() < width
    )
