"""CUDA's attention on the CPU: each card's choice of kernel, and the fused kernels' operators.

The choice follows PyTorch's sdp_utils.cpp, and the masks its attention.cpp. As in 2.13, the
memory-efficient kernel takes no grouped heads.
"""

import math
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from tests.pytorch.gpu.allocator import uncounted

aten = torch.ops.aten
CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
PRIORITY = [int(each) for each in (CUDNN, FLASH, EFFICIENT, MATH, SDPBackend.OVERRIDEABLE)]
_ALIGNMENT = 8
_CUDNNS_MINUS_INFINITY = -65504.0


def register(library, card):
    for key in ("AutogradCPU", "CPU"):
        library.impl("scaled_dot_product_attention", partial(_attention, card), key)
    for kind in ("flash", "efficient", "cudnn"):
        name = f"_scaled_dot_product_{kind}_attention"
        for each, compute in ((name, _forward), (f"{name}_backward", _backward)):
            library.impl(each, partial(_fused, getattr(aten, each).default, compute), "CPU")


def _choice(card, query, key, value, mask, is_causal):
    flags, is_new = torch.backends.cuda, card.get_device_capability() >= (8, 0)
    is_dense = query.ndim == 4 and all(each.stride(-1) == 1 for each in (query, key, value))
    is_half = is_dense and is_new and query.element_size() == 2 and query.shape[-1] <= 256
    is_aligned = query.shape[-1] * query.element_size() % 16 == 0
    can_run = {
        CUDNN: flags.cudnn_sdp_enabled()
        and is_half
        and is_aligned
        and key.shape[-2] > 1
        and query.shape[-1] <= 128
        and not (mask is not None and mask.requires_grad),
        FLASH: flags.flash_sdp_enabled()
        and is_half
        and mask is None
        and not (is_causal and query.shape[-2] != key.shape[-2]),
        EFFICIENT: flags.mem_efficient_sdp_enabled()
        and is_dense
        and is_aligned
        and query.shape[:2] == key.shape[:2]
        and query.dtype in (torch.float16, torch.float32, *[torch.bfloat16] * is_new),
        MATH: flags.math_sdp_enabled(),
    }
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if can_run.get(backend):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _attention(
    card, query, key, value, mask=None, dropout=0.0, is_causal=False, scale=None, enable_gqa=False
):
    heads, backend = (query, key, value), _choice(card, query, key, value, mask, is_causal)
    if mask is not None and mask.dtype == torch.bool:
        hidden = _CUDNNS_MINUS_INFINITY if backend == CUDNN else -math.inf
        mask = torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=query.dtype))
    if backend == MATH:
        unfused = partial(aten._scaled_dot_product_attention_math, enable_gqa=enable_gqa)
        return unfused(*heads, mask, dropout, is_causal, scale=scale)[0]
    if backend == FLASH:
        return aten._scaled_dot_product_flash_attention(*heads, dropout, is_causal, scale=scale)[0]
    fused = aten._scaled_dot_product_cudnn_attention
    if backend == EFFICIENT:
        fused = aten._scaled_dot_product_efficient_attention
        mask = None if mask is None else _aligned(mask).expand(*query.shape[:-1], key.shape[-2])
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in heads)
    return fused(*heads, mask, trains, dropout, is_causal, scale=scale)[0]


def _aligned(mask):
    if mask.stride(-1) == 1 and not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return functional.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


def _fused(operator, compute, *args, **kwargs):
    """Allocate the results that PyTorch says CUDA's operator has, and fill them in."""
    names = (argument.name.rstrip("_") for argument in operator._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    layouts = operator(*(_empty_like(each, "meta") for each in args), **kwargs)
    results = tuple(_empty_like(each, "cpu") for each in layouts)
    with uncounted(), torch._C._DisableAutocast():
        compute(results, **given)
    return results


def _empty_like(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def _forward(results, query, key, value, dropout_p=0.0, **options):
    scores = _scores(query, key, **options)
    totals = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0.0)  # A hidden row gives zeros.
    seed = int(torch.randint(2**31, ())) if dropout_p else 0
    weights = _dropped((scores - totals[..., None]).exp(), dropout_p, seed)
    results[0].copy_(weights @ _for_each_head(value, query))
    # The efficient kernel pads these with infinities.
    results[1].fill_(math.inf)
    if results[1].numel():
        results[1].flatten(2)[..., : query.shape[-2]] = totals
    results[2 if len(results) == 4 else 6].fill_(seed)


def _backward(results, grad_out, query, key, value, out, logsumexp, philox_seed, **options):
    seed, dropout = philox_seed.flatten().tolist()[0], options["dropout_p"]
    totals = logsumexp.flatten(2)[..., : query.shape[-2], None]
    weights, grad_out = (_scores(query, key, **options) - totals).exp(), grad_out.float()
    of_weights = _dropped(grad_out @ _for_each_head(value, query).mT, dropout, seed)
    of_scores = weights * (of_weights - (grad_out * out).sum(-1, keepdim=True))
    scale = options.get("scale") or query.shape[-1] ** -0.5
    gradients = (
        scale * of_scores @ _for_each_head(key, query),
        scale * of_scores.mT @ query.float(),
        _dropped(weights, dropout, seed).mT @ grad_out,
        of_scores,
    )
    for result, gradient in zip(results, gradients, strict=False):
        if result is not None:
            result.copy_(gradient.unflatten(1, (result.shape[1], -1)).sum(2))


def _scores(query, key, attn_bias=None, is_causal=False, scale=None, **_):
    scores = query.float() @ _for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
    return scores if attn_bias is None else scores + attn_bias


def _for_each_head(grouped, query):
    return grouped.float().repeat_interleave(query.shape[1] // grouped.shape[1], 1)


def _dropped(weights, share, seed):
    if not share:
        return weights
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed))
    return weights * (draws >= share) / (1 - share)
