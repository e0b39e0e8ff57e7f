"""The settings and arguments of Hugging Face's models that change a step's memory."""

import sys
from collections.abc import Iterable, Mapping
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


def padding_masks(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The masks with a row for each sequence, in which 0 hides padding."""
    return {
        name: mask
        for name, mask in arguments.items()
        if (name.endswith("attention_mask") and "global" not in name) or name == "prompt_mask"
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel()
    }


def packed_positions(arguments: Mapping[str, Any]) -> Tensor | None:
    """The positions in which transformers looks for packed sequences, if it does."""
    positions = arguments.get("position_ids")
    if arguments.get("attention_mask") is not None or not isinstance(positions, Tensor):
        return None
    return positions if positions.ndim == 2 and positions.numel() else None


def with_every_token(arguments: dict[str, Any], *, with_mask: bool) -> dict[str, Any]:
    """Unmask every token. ``with_mask`` leaves one out, as transformers drops a full mask."""
    full = {}
    for name, mask in padding_masks(arguments).items():
        full[name] = torch.ones_like(mask, device="cpu" if mask.is_meta else None)
        if with_mask and mask.shape[1] > 1:
            full[name][0, -1] = 0
    if isinstance(completions := arguments.get("completion_mask"), Tensor):
        full["completion_mask"] = torch.ones_like(completions)
    positions = packed_positions(arguments)
    if with_mask and positions is not None and not positions.is_meta:
        full["position_ids"] = positions.clone()
        full["position_ids"][0, -1] = 0
    return arguments | full
