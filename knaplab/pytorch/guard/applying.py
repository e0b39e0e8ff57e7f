"""Install a plan on a model, in place, and remove it again."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

from torch import nn

from knaplab import progress
from knaplab.errors import InvalidProblem, PlanWarning
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan, Identity, check_plan, read_plan
from knaplab.peak.checkpoints.signature import TRAINED
from knaplab.problem import whole_number
from knaplab.pytorch import gpu, stand_ins
from knaplab.pytorch.guard import Guard, guard_of
from knaplab.pytorch.guard.device_limit import check_free_memory
from knaplab.pytorch.guard.replanning import Replanner
from knaplab.pytorch.guard.request import Request
from knaplab.pytorch.huggingface import REPLACED, attentions_serving, is_trainer, own_checkpointing
from knaplab.pytorch.private.eager import set_global_hook, uncompiled
from knaplab.pytorch.runtime.verifier import VERIFY_EVERY
from knaplab.pytorch.trace.signing import digest_of, parameters_in, weight_settings

_ATTRIBUTE = "_knaplab_checkpoints"
ON_TRAINER = "_knaplab_steps"


def apply(
    model: Any,
    plan: CheckpointPlan | str | os.PathLike[str] | None,
    *,
    verify_every: int = VERIFY_EVERY,
) -> CheckpointPlan | None:
    """Set a plan's checkpoints on a model, in place and with no search. Return the plan.

    A training batch that is larger than the plan's raises `knaplab.OutOfMemory`. Any other step for
    which the limit may not hold gives a warning.

    Parameters
    ----------
    plan
        A plan, the file that `knaplab.write` made of one, or None to take a plan off again. With
        None, a trainer may stand in the model's place.
    verify_every
        As in `checkpoint`.

    Raises
    ------
    InvalidProblem
        If the plan was made for another model. This one then stays as it was.
    """
    if is_trainer(model):
        if plan is not None:
            raise InvalidProblem(
                "A trainer's plan is made from its own step: call kt.checkpoint(trainer), or set "
                "this plan on trainer.model."
            )
        if hooks := vars(model).get(ON_TRAINER):
            hooks.remove()
        model = model.model
    model = unwrapped(model)
    if isinstance(plan, str | os.PathLike):
        plan = read_plan(plan)
    plan = getattr(plan, "plan", None) or plan  # A pending plan that has been made.
    if plan is None:
        remove(model)
        return None
    if not isinstance(plan, CheckpointPlan):
        raise InvalidProblem(
            f"plan is {plan!r:.60}: give what kt.checkpoint returns, a file or None."
        )
    check_plan(plan)
    verify_every = whole_number(verify_every, "verify_every", 0)
    install(model, _matched_to(model, plan), None, verify_every)
    return plan


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the two kinds of DataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module.")
    inner: Any = uncompiled(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
        inner = inner.module
    return model if inner is model else unwrapped(inner)


def install(
    model: nn.Module,
    plan: CheckpointPlan,
    request: Request | None,
    verify_every: int,
    *,
    replaces_quietly: bool = False,
) -> Guard:
    """Replace any plan on a model with this one, and turn its own checkpointing off."""
    check_free_memory(model, plan)
    replanner = Replanner(plan, request)
    if replaces_quietly:
        replanner.warned.add(REPLACED)
    elif own_checkpointing(model.modules()):
        warnings.warn(REPLACED, PlanWarning, stacklevel=3)
    with stand_ins.deferring_interrupts():
        remove(model)
        guard = vars(model)[_ATTRIBUTE] = Guard(model, replanner, verify_every)
    return guard


@stand_ins.deferring_interrupts()
def remove(model: nn.Module) -> None:
    for guard in _guards_in(model):
        guard.remove()
        set_global_hook(guard.checks.model, None)  # Ctrl-C in a forward pass leaves it.
        vars(guard.checks.model).pop(_ATTRIBUTE, None)


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Let a model run as if it had no plan, for a while."""
    with ExitStack() as stack:
        for guard in _guards_in(model):
            stack.enter_context(guard.checks.suspended())
        yield


@contextmanager
def planning_for(model: nn.Module) -> Iterator[None]:
    """Suspend a model's plan and show progress, while a new plan is made."""
    with gpu.leaving_no_mark(model), suspended(model), progress.planning(), _older_objects_frozen():
        yield


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Spare the collector from walking all of torch and transformers after every few traces."""
    if gc.get_freeze_count():  # The program's own freeze must outlast ours.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _guards_in(model: nn.Module) -> list[Guard]:
    """The guards in a model, with any left by a wrapper that is gone, as after peft's merge."""
    found = (vars(module).get(_ATTRIBUTE) or guard_of(module) for module in model.modules())
    return list(dict.fromkeys(filter(None, found)))


def _matched_to(model: nn.Module, plan: CheckpointPlan) -> CheckpointPlan:
    """Refuse a plan for another model, and add the weights to a signature that lacks them.

    `knaplab fit` has only a configuration, so it knows the weights' totals and not their layout.
    """
    trains_fewer = _check_model(model, plan)
    _check_paths(model, plan)
    if plan.signature is None:
        return plan
    modules = list(model.modules())
    weights = weight_settings(modules, parameters_in(modules), is_sharded=plan.shards > 1)
    if trains_fewer:
        del weights[TRAINED]  # So the first step is traced.
    settings = weights | plan.signature.settings
    return replace(plan, signature=plan.signature._replace(settings=settings))


def _check_model(model: nn.Module, plan: CheckpointPlan) -> bool:
    """Refuse another model. Return whether this one trains fewer parameters than planned."""
    parameters = [
        (p.numel(), p.numel() * p.element_size(), p.requires_grad) for p in model.parameters()
    ]
    digests = {digest_of(model, attention) for attention in attentions_serving(model)}
    found = Identity(
        plan.model.digest if plan.model.digest in digests else "",
        sum(count for count, _, _ in parameters),
        sum(size for _, size, _ in parameters),
        sum(size for _, size, trains in parameters if trains),
    )
    paths = dict(model.named_modules())
    missing = [block.path for block in plan.blocks if block.path not in paths]
    # More trained weights also need more optimizer state, which a step's trace does not show.
    trains_fewer = (
        TRAINED not in plan.step.settings and found.gradient_bytes < plan.model.gradient_bytes
    )
    differences = {
        f"has no block {missing[0] if missing else ''!r:.80}": bool(missing),
        f"has {found.parameters:,} parameters, not {plan.model.parameters:,}": found.parameters
        != plan.model.parameters,
        "holds its weights in another precision": found.weight_bytes != plan.model.weight_bytes,
        "trains other parameters": found.gradient_bytes != plan.model.gradient_bytes
        and not trains_fewer,
        "has other modules, or another attention implementation": found.digest != plan.model.digest,
    }
    if difference := next((words for words, differs in differences.items() if differs), None):
        raise InvalidProblem(
            f"The plan was made for another model ({plan.title[:80]}): this one {difference}. "
            "Make a plan for it with kt.checkpoint."
        )
    return trains_fewer


def _check_paths(model: nn.Module, plan: CheckpointPlan) -> None:
    """Refuse a plan that names a module or a buffer which the model lacks."""
    paths = dict(model.named_modules())
    for block in plan.blocks:
        _check_names(paths[block.path], block)
    named = [f"{tiles.block}.{part}".rstrip(".") for tiles in plan.tiles for part in tiles.parts]
    for path in named + ([plan.chunks.head] if plan.chunks else []):
        if path not in paths:
            raise InvalidProblem(
                f"The plan splits {path!r:.80}, and the model has no such module: "
                "write the plan again."
            )


def _check_names(module: nn.Module, block: BlockPlan) -> None:
    modules = {name.rpartition(":")[0] for name in block.saved} - {""}
    buffers = {name.partition("[")[0] for name in block.buffers}  # It may lie in a list.
    for kind, names in (("module", modules), ("buffer", buffers)):
        for name in sorted(names):
            try:
                is_known = isinstance(attrgetter(name)(module), nn.Module) == (kind == "module")
            except AttributeError:
                is_known = False
            if not is_known:
                raise InvalidProblem(
                    f"The plan names {name!r:.80} in the block {block.path!r:.80}, which has no "
                    f"such {kind}: write the plan again."
                )
