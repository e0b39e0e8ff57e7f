"""A step's signature, which describes what a plan was made for, and how two of them differ.

Settings are stored in plan files as the words that warnings quote. Changing those words makes
every stored plan differ from its own step.
"""

import zlib
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import RESULTS, Elements, InputSizes

Shapes = dict[str, tuple[int, ...]]
Dropouts = Sequence[tuple[int, str]]  # Each rate above 0: its module's number, and its attribute.

ATTENTION, AUTOCAST, CHOICES, DROPOUT = "attention", "autocast", "choices", "dropout"
LIMIT, MODE, TRAINED, WRAPPER, UNSIGNED = "limit", "mode", "trained", "wrapper", "unsigned"
INPUTS, OVERRUNS = "modules' inputs", "overruns"
_UNTRACED_RESULTS = 1.001  # A trainer may mask or scale its loss in a way that no trace has.
USUAL = {MODE: "training mode", WRAPPER: "its own forward"}


class StepSignature(NamedTuple):
    """Everything that is known to decide a step's memory.

    Attributes
    ----------
    shapes
        The shapes of the model's tensor arguments. None for a version 1 file, which lacks them.
    arguments
        What each argument is, such as "True" or "a 2-D int64 tensor". None and defaults are absent.
    values
        The values of the arguments that are numbers or text.
    settings
        In words: autocast as the blocks see it, the mode, the weights, which of them are trained,
        the kernels, the attention, where dropout is on, FSDP2's precision, any wrapper around
        ``forward``, and the plan's own choices and limit, which may have been edited.
    inputs
        The sizes of its modules' inputs and its operators' results. None leaves them unchecked.
    has_own_loss
        Whether the step includes a loss that was given with ``loss=``.
    """

    shapes: Shapes | None
    arguments: dict[str, str]
    values: dict[str, str]
    settings: dict[str, str]
    loop: Loop
    inputs: InputSizes | None = None
    has_own_loss: bool = False

    def under(self, autocast: str) -> "StepSignature":
        """Return it with autocast set to a dtype's name, or to "" for none."""
        words = f"{autocast or 'no'} autocast"
        return self._replace(settings=self.settings | {AUTOCAST: words})


def operator_settings(kernels: str, attention: str, dropouts: Dropouts) -> dict[str, str]:
    """Word the settings that decide which operators run."""
    return {
        "kernels": f"{kernels} kernels",
        ATTENTION: f"{attention or 'its own'} attention",
        DROPOUT: f"{len(dropouts)} dropout rates above 0 (set {checksum(list(dropouts))})",
    }


def gathered_in(dtype: str) -> dict[str, str]:
    """Word the dtype in which FSDP2 gathers weights. It is "" if no policy names one."""
    return {"precision": f"weights gathered in {dtype or 'their own dtype'}"}


def checksum(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


class Effect(Enum):
    """What a difference means for a plan."""

    LARGER = "the batch is larger"
    CHANGED = "the plan is for another step"
    UNSURE = "only a trace can tell"


class Difference(NamedTuple):
    """One way in which a step differs from the planned one. ``name`` is an argument or setting."""

    effect: Effect
    name: str
    words: str


def differences(planned: StepSignature, step: StepSignature) -> list[Difference]:
    """List everything that keeps a plan from covering a step."""
    found = [
        _setting_difference(name, planned.settings.get(name), words)
        for name, words in step.settings.items()
        if planned.settings.get(name) != words and (name != LIMIT or LIMIT in planned.settings)
    ]
    found += _loop_differences(planned.loop, step.loop) + _input_differences(planned, step)
    if planned.shapes is None:
        stated = [each for each in found if each.name in ("loop", *planned.settings)]
        words = "the plan has no signature to say how"
        return [*stated, Difference(Effect.UNSURE, UNSIGNED, words)]
    return found + larger(planned.shapes, step.shapes or {}) + _argument_differences(planned, step)


def larger(planned: Shapes, shapes: Shapes) -> list[Difference]:
    """List the tensors that are larger than planned in some dimension."""
    return [
        Difference(
            Effect.LARGER,
            name,
            f"its argument {name} has the shape {list(shape)}, not {list(planned[name])}",
        )
        for name, shape in shapes.items()
        if len(planned.get(name, ())) == len(shape) and any(map(int.__gt__, shape, planned[name]))
    ]


def _setting_difference(name: str, was: str | None, now: str) -> Difference:
    if name == OVERRUNS:
        return Difference(Effect.UNSURE, name, "an earlier step took more than was predicted")
    if was is None:
        return Difference(Effect.UNSURE, name, f"it has {now}, which the plan does not state")
    if name in (CHOICES, LIMIT):
        return Difference(Effect.UNSURE, name, f"someone has edited the plan's {name}")
    is_still_fused = name == ATTENTION and was == "sdpa attention" and "flash" in now
    is_unsure = is_still_fused or name in (DROPOUT, MODE, WRAPPER)
    effect = Effect.UNSURE if is_unsure else Effect.CHANGED
    now, was = (each.partition(" (set ")[0] for each in (now, was))  # Without the checksum.
    return Difference(
        effect, name, f"it has {now}, " + ("but not the same ones" if now == was else f"not {was}")
    )


def _argument_differences(planned: StepSignature, step: StepSignature) -> list[Difference]:
    found = []
    for name in planned.arguments | step.arguments:
        was, now = (each.arguments.get(name, "left out") for each in (planned, step))
        if was == now and name in step.values:
            was, now = planned.values.get(name, step.values[name]), step.values[name]
        if was != now:
            words = f"its argument {name} is {now}, and was {was}"
            found.append(Difference(Effect.UNSURE, name, words))
    return found


def _input_differences(planned: StepSignature, step: StepSignature) -> list[Difference]:
    factor, words = growth(planned.inputs, step.inputs)
    return [Difference(Effect.UNSURE, INPUTS, words)] if factor > 1 else []


def growth(
    planned: InputSizes | None, inputs: InputSizes | None, fields: Sequence[str] = Elements._fields
) -> tuple[float, str]:
    """The most by which a module's input has grown, as a factor and in words."""
    if planned is None or inputs is None:
        return 1, ""
    counts = (
        (getattr(elements, field), getattr(planned.get(kind, Elements()), field), kind, field)
        for kind, elements in inputs.items()
        for field in fields
    )
    return max(
        (
            (
                now / max(was, 1),
                f"{_subject_of(kind, field)} {now:,} elements, not {was:,}",
            )
            for now, was, kind, field in counts
            if now > was * (_UNTRACED_RESULTS if kind == RESULTS else 1)
        ),
        default=(1, ""),
    )


def _subject_of(kind: str, field: str) -> str:
    if kind == RESULTS:
        return "its operators make" if field == "total" else "its largest result has"
    return "over all its calls, " * (field == "total") + f"the module {kind!r} is given"


def _loop_differences(planned: Loop, loop: Loop) -> list[Difference]:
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
    return [Difference(Effect.CHANGED, "loop", words) for words, is_so in changes.items() if is_so]


def _devices(loop: Loop) -> str:
    return f"{loop.shards} FSDP2 shards" if loop.shards > 1 else "one device"
