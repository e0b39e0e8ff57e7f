"""CUDA's autocast rules in the place of the CPU's. They are read from PyTorch's own header."""

import re
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.pytorch.gpu.compiling import TORCH


def register(library):
    on_cpu, on_cuda = map(_registered, ("AutocastCPU", "AutocastCUDA"))
    for name in on_cpu - on_cuda:
        library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    rules = {
        "LOWER_PRECISION_FP": partial(_cast, lambda _: torch.get_autocast_dtype("cpu")),
        "FP32": partial(_cast, lambda _: torch.float32),
        "PROMOTE": partial(_cast, _widest),
        "FP32_SET_OPT_DTYPE": _with_float32_result,
    }
    for policy, rule in rules.items():
        for name in _listed(policy) & on_cuda - on_cpu:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(rule, operator), "AutocastCPU")


@cache
def _registered(key):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


@cache
def _listed(policy):
    header = (TORCH / "include/ATen/autocast_mode.h").read_text()
    macro = header.split(f"#define AT_FORALL_{policy}(_)")[1].split("\n\n")[0]
    return {entry.replace(", ", ".") for entry in re.findall(r"_\((.+)\)", macro)}


def _is_eligible(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype != torch.float64


def _widest(args):
    is_wide = any(_is_eligible(each) and each.dtype == torch.float32 for each in tree_leaves(args))
    return torch.float32 if is_wide else torch.get_autocast_dtype("cpu")


def _cast(dtype_for, operator, *args, **kwargs):
    dtype = dtype_for(args)
    with torch._C._DisableAutocast():
        args = tree_map(lambda each: each.to(dtype) if _is_eligible(each) else each, args)
        return operator(*args, **kwargs)


def _with_float32_result(operator, *args, **kwargs):
    place = [argument.name for argument in operator._schema.arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= place and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    with torch._C._DisableAutocast():
        return operator(*args, **kwargs)
