"""What a trainer's arguments say about its device, and what `train` will do to its model."""

from contextlib import suppress
from typing import Any, cast

import torch
from torch import nn

from knaplab.errors import ACCELERATE, TRANSFORMERS, InvalidProblem, require
from knaplab.pytorch import gpu, stand_ins
from knaplab.pytorch.huggingface import own_checkpointing, quantisation_bytes
from knaplab.pytorch.measuring import unsupported
from knaplab.pytorch.trainers.trainer_step import isolated

_SPLITS = ("tp", "cp", "sp")
_MOST_MODELS = 100  # A longer list is a data set.


def check_supported(trainer: Any) -> None:
    require("Planning a trainer", TRANSFORMERS, ACCELERATE)
    args, accelerator = trainer.args, trainer.accelerator
    if args.device.type not in ("cpu", "cuda"):
        raise unsupported([args.device])
    if len(gpus := {each.device for each in trainer.model.parameters() if each.is_cuda}) > 1:
        raise unsupported(gpus)
    offloaded = {"cpu", "disk"} & {*map(str, getattr(trainer.model, "hf_device_map", {}).values())}
    sizes = (getattr(accelerator.parallelism_config, f"{kind}_size", 1) for kind in _SPLITS)
    is_fsdp1 = trainer.is_fsdp_enabled and not accelerator.is_fsdp2
    obstacles = {
        "has no train_dataset: give it one first": trainer.train_dataset is None,
        "would run DataParallel: launch it with torchrun, or show it one GPU with "
        "CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "has weights that device_map offloads, which is not modelled: load the model with "
        "device_map={'': 0}, in 4 bits if need be": bool(gpus and offloaded),
        "uses DeepSpeed, whose memory is not modelled: use FSDP2": trainer.is_deepspeed_enabled,
        "uses FSDP1, whose memory is not modelled: use FSDP2": is_fsdp1,
        "splits tensors or sequences over devices, which is not modelled": max(sizes) > 1,
        "has torch_compile on, which decides for itself what to keep: turn it off": (
            args.torch_compile
        ),
    }
    for words in (words for words, is_so in obstacles.items() if is_so):
        raise InvalidProblem(f"This {type(trainer).__name__} {words}.")


def later_change(trainer: Any) -> str:
    """Word any change that `train` makes to the model and that cannot be imitated, or return ""."""
    elsewhere = any(p.device.type != trainer.args.device.type for p in trainer.model.parameters())
    changes = {
        "the model is sharded": trainer.is_fsdp_enabled or stand_ins.is_sharded(trainer.model),
        "model_init makes the model": trainer.model_init is not None,
        "Liger's kernels are put in": trainer.args.use_liger_kernel,
        "the model moves to its device": elsewhere,
    }
    return next((words for words, is_so in changes.items() if is_so), "")


def prepare_as_train_does(trainer: Any, model: nn.Module) -> None:
    """Do to the model what `train` does before the first step. The caller undoes it."""
    from accelerate.utils import convert_outputs_to_fp32
    from transformers.integrations.neftune import activate_neftune

    model.train()
    if trainer.args.activation_checkpointing:
        cast(Any, model).activation_checkpointing_enable()  # Embeddings then need a gradient.
    if trainer.neftune_noise_alpha is not None:
        activate_neftune(model, trainer.neftune_noise_alpha)
    if trainer.accelerator.native_amp and not hasattr(model, "_original_forward"):
        model.forward = convert_outputs_to_fp32(trainer.accelerator.autocast()(model.forward))


def use_own_checkpointing(model: nn.Module) -> bool:
    """Turn a model's own checkpointing on, if it has any. Return whether it is on."""
    if not own_checkpointing(model.modules()):
        with suppress(AttributeError, ValueError):
            # transformers renamed the method, and warns of the old name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or cast(Any, model).gradient_checkpointing_enable)({"use_reentrant": False})
    return bool(own_checkpointing(model.modules()))


def leave_out_fsdps_checkpoints(trainer: Any) -> None:
    """Turn off FSDP's own checkpoints now, since they cannot be removed once they are set."""
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.activation_checkpointing = False


def keeps_whole_gradients(trainer: Any) -> bool:
    """Whether FSDP2 skips synchronising gradients while they accumulate."""
    syncs = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    return stand_ins.is_sharded(trainer.model) and not syncs


def whole_memory(trainer: Any) -> int:
    args = trainer.args
    if not gpu.is_gpu(args.device):
        raise InvalidProblem(
            f"The trainer runs on the {args.device.type.upper()}, so there is no GPU whose memory "
            'could be the limit: give memory="8 GB" for all tensors, or peak= for the step alone.'
        )
    is_shared = getattr(args, "use_vllm", False) and args.vllm_mode == "colocate"
    share = 1 - args.vllm_gpu_memory_utilization if is_shared else 1
    return int(share * torch.cuda.mem_get_info(args.device)[1])


def optimizer_in(trainer: Any) -> Any:
    """The trainer's optimizer, or one like that which it will make."""
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if "layerwise" in name or "lomo" in name:
        raise InvalidProblem(
            f"{name} updates weights during the backward pass, so its memory cannot be measured "
            "alone: give optimizer= the name of one with as much state, or give peak=."
        )

    def created() -> Any:
        trainer.create_optimizer()
        return trainer.optimizer

    return trainer.optimizer or isolated(trainer, created)


def other_models(trainer: Any, model: nn.Module) -> tuple[nn.Module, ...]:
    """The models that a trainer holds beside the trained one: a reference, a teacher, rewards."""
    lists = (each if isinstance(each, list) else [each] for each in vars(trainer).values())
    found = (each for own in lists for each in own[:_MOST_MODELS] if isinstance(each, nn.Module))
    return tuple(each for each in dict.fromkeys(found) if model not in each.modules())


def bytes_of(others: tuple[nn.Module, ...], model: nn.Module, device: torch.device) -> int:
    """The other models' bytes on a device. A sharded one counts whole, to cover what it gathers."""
    tensors = {t for other in others for t in (*other.parameters(), *other.buffers())}
    tensors -= {*model.parameters(), *model.buffers()}
    here = (each for each in tensors if each.device.type == device.type)
    return sum(t.numel() * t.element_size() for t in here) + sum(map(quantisation_bytes, others))
