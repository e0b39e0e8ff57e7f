"""The settings and arguments of Hugging Face's models that change a step's memory."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

REPLACED = "Hugging Face's own gradient checkpointing was on, and this plan replaces it."

_OWN = "gradient_checkpointing"
_INDIFFERENT = frozenset(
    {"num_items_in_batch", "return_dict", "use_cache"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}  # Of packed sequences.
)
_DEFAULT_IN_CONFIG = ("output_attentions", "output_hidden_states", "output_router_logits")


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def fuses_loss(arguments: dict[str, Any]) -> bool:
    """Whether a call asks for TRL's head, which never makes the whole logits."""
    return bool(arguments.get("fused_lm_head"))


def copy_quantisation(weight: Tensor, stand_in: Tensor) -> None:
    """Give a stand-in the scales that bitsandbytes keeps in an attribute of a 4-bit weight."""
    if state := getattr(weight, "quant_state", None):
        vars(stand_in)["quant_state"] = state


def quantisation_bytes(model: nn.Module) -> int:
    """The scales of bitsandbytes's 4-bit weights, which are neither parameters nor buffers."""
    states = [getattr(each, "quant_state", None) for each in model.parameters()]
    states += [state.state2 for state in states if state]
    return sum(state.absmax.nbytes for state in states if state)


def own_checkpointing(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules in which the library's own checkpointing is on."""
    return [module for module in modules if vars(module).get(_OWN) is True]


def switch_own_checkpointing(modules: Iterable[nn.Module], *, on: bool) -> None:
    for module in modules:
        setattr(module, _OWN, on)


def attention_of(model: nn.Module) -> str:
    return str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def attentions_serving(model: nn.Module) -> list[str]:
    """The implementations whose plans a model can use. Flash attention is fused, as SDPA is."""
    own = attention_of(model)
    return [own, "sdpa"] if "flash" in own else [own]


def arguments_that_count(model: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call that affect memory, including those that the config supplies."""
    config = getattr(model, "config", None)
    if not hasattr(config, "_attn_implementation"):
        return arguments
    counted = {name: value for name, value in arguments.items() if name not in _INDIFFERENT}
    for name in _DEFAULT_IN_CONFIG:
        given = counted.get(name)
        counted[name] = (getattr(config, name, None) if given is None else given) or None
    return counted


def with_padding(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Hide one token in each mask. transformers drops a full mask, and padding needs more."""
    padded = dict(kwargs)
    for name, mask in kwargs.items():
        if name.endswith("attention_mask") and isinstance(mask, Tensor) and mask.ndim == 2:
            padded[name] = torch.ones_like(mask, device="cpu") if mask.is_meta else mask.clone()
            if mask.shape[1] > 1:
                padded[name][0, -1] = 0
    return padded
