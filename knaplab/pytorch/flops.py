"""The FLOPs of one call of an operator, by PyTorch's formulas and those that it lacks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Products, convolutions and attention count. Everything else is 0."""
    packet = getattr(operator, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    if packet is CPU_ATTENTION:
        return attention_flops(*(tensor.shape for tensor in args[:3]))
    if "grouped_mm" in name and not name.endswith("backward"):
        return 2 * math.prod(args[0].shape) * int(args[1].shape[-1])
    if name == "gemm_4bit":
        return 2 * math.prod(args[0].shape) * int(args[2][0])
    if name == "mkldnn_rnn_layer":
        return 2 * math.prod(args[0].shape[:-1]) * sum(math.prod(w.shape) for w in args[1:3])
    if packet not in flop_registry:
        return 0
    return int(flop_registry[packet](*args, **kwargs, out_val=result))


def attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> int:
    """The two products of attention, from the shapes of its arguments."""
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))
