"""What a plan was made for, and the one comparison that says whether a step is that."""

import math
from enum import Enum
from typing import NamedTuple

from knaplab.peak.checkpoints.simulation import Loop

Shapes = dict[str, tuple[int, ...]]

AUTOCAST, CHOICES, DROPOUT, MODE, WRAPPER = "autocast", "choices", "dropout", "mode", "wrapper"
ATTENTION = "attention"
USUAL = {MODE: "training mode", WRAPPER: "its own forward"}


class StepSignature(NamedTuple):
    """All that is known to decide a step's memory. What a table leaves out is not compared.

    Attributes
    ----------
    shapes
        Of the model's tensor arguments, or None where a plan knows only those of its blocks.
    arguments
        What each argument is, such as "True" or "a 2-D int64 tensor". None and defaults are absent.
    values
        Those of the arguments that are numbers or text.
    settings
        In words: autocast as the blocks see it, the mode, the weights, which of them are trained,
        the kernels, the attention, where dropout is on, FSDP2's precision, any wrapper around
        ``forward``, and the plan's own choices, which may have been edited.
    load
        The elements of all tensors that one forward pass gives to blocks, or 0 if that is unknown.
    has_own_loss
        Whether the step includes a loss that was given with ``loss=``.
    """

    shapes: Shapes | None
    arguments: dict[str, str]
    values: dict[str, str]
    settings: dict[str, str]
    loop: Loop
    load: int = 0
    has_own_loss: bool = False

    def under(self, autocast: str) -> "StepSignature":
        """With autocast's dtype, or with "" for none."""
        words = f"{autocast or 'no'} autocast"
        return self._replace(settings=self.settings | {AUTOCAST: words})


class Effect(Enum):
    """What a difference does to a plan."""

    LARGER = "the batch is larger"
    CHANGED = "the plan is for another step"
    UNSURE = "only a trace can tell"


class Difference(NamedTuple):
    """``name`` is an argument or a setting."""

    effect: Effect
    name: str
    words: str


def differences(planned: StepSignature, step: StepSignature) -> list[Difference]:
    """All that keeps a plan from covering a step."""
    found = [
        Difference(
            _effect_of(name, planned.settings[name], words),
            name,
            f"it has {words}, not {planned.settings[name]}",
        )
        for name, words in step.settings.items()
        if planned.settings.get(name, words) != words
    ]
    found += [Difference(Effect.CHANGED, "loop", each) for each in _loops(planned.loop, step.loop)]
    return found + larger(planned.shapes or {}, step.shapes or {}) + _arguments(planned, step)


def _effect_of(name: str, was: str, now: str) -> Effect:
    is_still_fused = name == ATTENTION and was == "sdpa attention" and "flash" in now
    is_unsure = is_still_fused or name in (CHOICES, DROPOUT, MODE, WRAPPER)
    return Effect.UNSURE if is_unsure else Effect.CHANGED


def growth(traced: Shapes, shapes: Shapes) -> float:
    """The most that memory can grow by, between tensors of the same names and ranks.

    The dimension that grew most counts twice, as masks and attention's scores are square.
    """
    ratios = [
        [max(1, now / max(1, was)) for now, was in zip(shape, traced[name], strict=True)]
        for name, shape in shapes.items()
    ]
    return max((math.prod(each) * max(each) for each in ratios), default=1)


def larger(planned: Shapes, shapes: Shapes) -> list[Difference]:
    return [
        Difference(
            Effect.LARGER,
            name,
            f"its argument {name} has the shape {list(shape)}, not {list(planned[name])}",
        )
        for name, shape in shapes.items()
        if len(planned.get(name, ())) == len(shape) and any(map(int.__gt__, shape, planned[name]))
    ]


def _arguments(planned: StepSignature, step: StepSignature) -> list[Difference]:
    found = []
    for name in planned.arguments | step.arguments:
        if planned.shapes is None and name in (step.shapes or {}):
            continue
        was, now = (each.arguments.get(name, "left out") for each in (planned, step))
        if was == now and name in step.values:
            was, now = planned.values.get(name, step.values[name]), step.values[name]
        if was != now:
            words = f"its argument {name} is {now}, and was {was}"
            found.append(Difference(Effect.UNSURE, name, words))
    return found


def _loops(planned: Loop, loop: Loop) -> list[str]:
    changes = {
        f"it runs on {_devices(loop)}, not {_devices(planned)}": loop.shards != planned.shards,
        f"it has {loop.passes} forward passes before a backward pass, not {planned.passes}": (
            loop.passes > planned.passes
        ),
        "its gradients accumulate": loop.accumulate > planned.accumulate,
        "FSDP2 accumulates whole gradients, without synchronising them": (
            loop.is_unsynced > planned.is_unsynced
        ),
        "FSDP2 keeps the weights gathered, without resharding them": (
            loop.stays_gathered > planned.stays_gathered
        ),
    }
    return [words for words, differs in changes.items() if differs]


def _devices(loop: Loop) -> str:
    return f"{loop.shards} FSDP2 shards" if loop.shards > 1 else "one device"
