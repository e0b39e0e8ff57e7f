"""From a trace and a limit to a checkpoint plan, or to an error that says why none fits."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knaplab import progress
from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints import selection
from knaplab.peak.checkpoints.call_times import call_times_of
from knaplab.peak.checkpoints.candidates import Candidates, all_checkpointed, candidates_of
from knaplab.peak.checkpoints.chart import StepChart
from knaplab.peak.checkpoints.choices import Choice, Keep, Recompute
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan, Identity
from knaplab.peak.checkpoints.simulation import Loop, Usage, simulate
from knaplab.peak.checkpoints.timeline import item_name, timeline_of
from knaplab.peak.checkpoints.trace import ESTIMATED, ON_DATA, OUTSIDE, Trace
from knaplab.problem import Problem, Status
from knaplab.units import Integers, format_peak, format_size

_SCALARS, _SCALARS_PER_CALL = 2048, 128  # Bytes that no operator shows.
_SKETCHES = 80_000  # The most that the comparison of two passes keeps on a GPU.
# While it reads a large tensor, it also holds one number for each stripe.
_LARGEST_WITHOUT_STRIPES, _LEAST_STRIPE_PERIOD = 2**19, 32
KIND_WORDS = {
    "gradient": "of gradients",
    "saved": "of saved activations and outputs",
    "recomputed": "of recomputed activations",
    "temporary": "of temporaries",
    "exchanged": "of FSDP2's gathered weights and buffers",
}
SMALLER_STEP = "use a smaller batch or shorter sequences"
_PERCENT_FREE = {ON_DATA: 3, ESTIMATED: 1}  # The margin of a less certain trace.


class Planner:
    """Plans the checkpoints of one trace in one training loop, for any number of limits."""

    def __init__(self, trace: Trace, loop: Loop) -> None:
        self.trace, self.loop, self._structure = trace, loop, trace.structure
        self._other = Planner(trace.other, loop) if trace.other else None
        self.no_checkpoints: list[Choice] = [Keep()] * len(self._structure.blocks)
        self.every_block = all_checkpointed(self._structure)
        self.every_second_block = [
            c if n % 2 == 0 else Keep() for n, c in enumerate(self.every_block)
        ]

    @cached_property
    def candidates(self) -> list[Candidates]:
        progress.report("choosing checkpoints")
        return candidates_of(self.trace, self.loop) if self._structure.calls else []

    @cached_property
    def peak_without_checkpoints(self) -> int:
        return self.peak(self.no_checkpoints)

    @cached_property
    def _with_every_block(self) -> Integers:
        return self.usage(self.every_block).total

    @cached_property
    def peak_with_every_block(self) -> int:
        other = self._other.peak_with_every_block if self._other else 0
        return max(int(self._with_every_block.max()), other)

    @cached_property
    def peak_between_passes(self) -> int:
        """The most memory between the blocks' two passes, with every block checkpointed."""
        calls = self._structure.calls
        replays = [call.replay for call in calls if call.replay >= 0]
        operations = [calls[-1].end, min(replays)] if replays else [0, -1]
        start, stop = timeline_of(self._structure).of_operation[operations]
        return int(self._with_every_block[start:stop].max(initial=0))

    @cached_property
    def most_freed_by_keeping(self) -> int:
        """The most by which blocks without a checkpoint could hold less between their passes.

        Such a block may let go of its inputs, but holds all that it made only to save.
        """
        structure, sizes, freed = self._structure, self.trace.sizes, 0
        is_needed = structure.released > structure.backward_start
        for number, call in enumerate(structure.calls):
            saved = np.unique(structure.saved[is_needed & (structure.saver == number)])
            own = saved[(structure.born[saved] >= call.start) & (structure.dies[saved] <= call.end)]
            kept = sizes.tensor[list(call.inputs)].sum() + sizes.overhead[call.block]
            freed += max(0, int(kept - sizes.tensor[own].sum()))
        return freed

    @cached_property
    def lowest_choices(self) -> list[Choice]:
        """The choices with the lowest peak, which is never above that of every block."""
        tried = [self.no_checkpoints, self.every_block]
        if self.candidates and len({call.block for call in self._structure.calls}) == len(
            self.candidates
        ):
            picks = selection.estimate(self.candidates, selection.lowest_limit(self.candidates))
            tried += [self._choices(picks)] if picks else []
        return min(tried, key=self.peak)

    @cached_property
    def lowest_peak(self) -> int:
        """The least limit for which `choices_within` finds choices."""
        return self.peak(self.lowest_choices)

    def usage(self, choices: Sequence[Choice]) -> Usage:
        return simulate(self.trace, choices, self.loop)

    def peak(self, choices: Sequence[Choice]) -> int:
        """The higher of the peaks with padding and without."""
        other = self._other.peak(self._other._adapted(choices)) if self._other else 0
        return max(self.usage(choices).peak, other)

    def choices_within(self, limit: int, *, quickly: bool = False) -> list[Choice] | None:
        """The quickest choices that fit, or None if there are none."""
        if self.peak_without_checkpoints <= limit:
            return self.no_checkpoints
        blocks, aim = [call.block for call in self._structure.calls], limit
        # The search sees one trace, and assumes that calls nest. So check its answer, and retry.
        for _ in range(3 if self.candidates else 0):
            if quickly:
                picks = selection.estimate(self.candidates, aim)
            else:
                picks = selection.choose(self.candidates, blocks, aim)
            if picks is None:
                break
            choices = self._choices(picks)
            if (excess := self.peak(choices) - limit) <= 0:
                return choices
            aim -= excess
        return self.lowest_choices if self.lowest_peak <= limit else None

    def is_best(self, choices: Sequence[Choice], limit: int) -> bool:
        """Whether these choices, which fit the limit, are proved to be the quickest that do."""
        if list(choices) == self.no_checkpoints:
            return True
        blocks = [call.block for call in self._structure.calls]
        picks = [pick for _, pick in self._picked(choices)]
        return len(set(blocks)) == len(blocks) and selection.is_best(self.candidates, picks, limit)

    def _choices(self, picks: selection.Picks) -> list[Choice]:
        choices = list(self.no_checkpoints)
        for call, options, pick in zip(self._structure.calls, self.candidates, picks, strict=True):
            choices[call.block] = options.choices[pick]
        return choices

    def recompute(self, choices: Sequence[Choice]) -> float:
        """The FLOPs that run twice, as a share of one forward pass."""
        flops, timeline = self.trace.sizes.flops, timeline_of(self._structure)
        repeated = sum(
            int(flops[choices[call.block].repeated(timeline, number)].sum())
            for number, call in enumerate(self._structure.calls)
        )
        return repeated / max(1, self.trace.forward_flops)

    def seconds(self, choices: Sequence[Choice]) -> float:
        """An estimate of the time that some choices add to a step. The search minimises this."""
        return sum(int(options.time[pick]) for options, pick in self._picked(choices)) / 1e9

    def seconds_without_checks(self) -> float:
        """The same for torch.utils.checkpoint on every block."""
        calls = zip(self._structure.calls, call_times_of(self.trace, is_checked=False), strict=True)
        return sum(self.every_block[call.block].price(times) for call, times in calls) / 1e9

    def _picked(self, choices: Sequence[Choice]) -> list[tuple[Candidates, int]]:
        calls = zip(self._structure.calls, self.candidates, strict=True)
        return [(options, options.choices.index(choices[call.block])) for call, options in calls]

    def plan(
        self,
        choices: Sequence[Choice],
        limit: int,
        *,
        is_proved: bool = False,
        device: Device | None = None,
        notes: Sequence[str] = (),
    ) -> CheckpointPlan:
        trace, structure, peak = self.trace, self._structure, self.peak(choices)
        held = sum(int(options.held[pick]) for options, pick in self._picked(choices))
        priced = f"Its time is estimated for {trace.prices.device}."
        plan = CheckpointPlan(
            title=trace.title,
            blocks=self._block_plans(choices),
            peak=peak,
            limit=limit,
            peak_without_checkpoints=self.peak_without_checkpoints,
            recompute=self.recompute(choices),
            seconds=self.seconds(choices),
            status=Status.OPTIMAL if is_proved else Status.FEASIBLE,
            accumulate=self.loop.accumulate,
            shards=self.loop.shards,
            autocast=structure.autocast,
            kernels=structure.device,
            model=Identity(
                structure.digest, trace.parameters(), trace.weight_bytes, trace.gradient_bytes
            ),
            device=device,
            problem=self._knapsack(held + limit - peak),
            notes=(*trace.notes, *notes, *[priced] * (structure.device == "cuda")),
        )
        return replace(plan, _chart=StepChart(self.usage_under(plan)))

    def kept(self, plan: CheckpointPlan) -> CheckpointPlan:
        """Keep the checkpoints of another trace's plan, and predict their peak for this trace."""
        choices = self._choices_in(plan)
        return replace(
            plan,
            blocks=self._block_plans(choices),
            peak=self.peak(choices),
            _chart=StepChart(self.usage_under(plan)),
            peak_without_checkpoints=self.peak_without_checkpoints,
        )

    def usage_under(self, plan: CheckpointPlan) -> Usage:
        """The usage of whichever step is the larger, with padding or without."""
        usages = (each.usage(each._choices_in(plan)) for each in (self, self._other) if each)
        return max(usages, key=lambda usage: usage.peak)

    def _choices_in(self, plan: CheckpointPlan) -> list[Choice]:
        return self._adapted([Recompute(b.saved) if b.checkpoint else Keep() for b in plan.blocks])

    def _adapted(self, choices: Sequence[Choice]) -> list[Choice]:
        """Another trace's choices, without what this one does not offer."""
        offered: list[set[str]] = [set() for _ in choices]
        structure = self._structure
        for call, span in zip(structure.calls, timeline_of(structure).spans, strict=True):
            offered[call.block].update(span.items)
        return [
            Recompute(tuple(name for name in map(item_name, choice.saved) if name in names))
            if isinstance(choice, Recompute) and block.can_checkpoint
            else Keep()
            for choice, block, names in zip(choices, structure.blocks, offered, strict=True)
        ]

    def _block_plans(self, choices: Sequence[Choice]) -> tuple[BlockPlan, ...]:
        dimensions = iter(self.trace.sizes.dimensions.tolist())
        return tuple(
            BlockPlan(
                block.path,
                isinstance(choice, Recompute),
                choice.saved if isinstance(choice, Recompute) else (),
                block.buffers,
                {name: tuple(itertools.islice(dimensions, n)) for name, n in block.arguments},
            )
            for block, choice in zip(self._structure.blocks, choices, strict=True)
        )

    def _knapsack(self, budget: int) -> Problem:
        """The plan as a knapsack: an item for each costly operation, and for each block's rest."""
        rows = []
        for call, options in zip(self._structure.calls, self.candidates, strict=True):
            path = self._structure.blocks[call.block].path
            for name, held, spared in options.items:
                module, _, op = name.rpartition(":")
                rows.append((held, spared, f"{path}.{module}".rstrip("."), op))
            if len(options.choices) > 1:
                held = int(options.held[0]) - sum(held for _, held, _ in options.items)
                spared = int(options.time[1]) - sum(spared for _, _, spared in options.items)
                rows.append((max(held, 0), spared, path, "the rest"))
        memory, runtime, modules, ops = zip(*rows, strict=True) if rows else ((),) * 4
        return Problem(
            memory,
            runtime,
            max(budget, 0),
            [f"{module}: {op}" for module, op in zip(modules, ops, strict=True)],
            ops=ops,
            modules=modules,
            title=f"Checkpoints of {self.trace.title or 'a model'}",
            runtime_unit="ns",
            about={"runtime": "estimated from fixed prices"},
        )

    def what_fills(self, choices: Sequence[Choice]) -> str:
        """The peak's parts in words, and its largest tensor."""
        usage, structure, size = self.usage(choices), self._structure, self.trace.sizes.tensor
        at = int(usage.total.argmax())
        parts = sorted(((int(own[at]), kind) for kind, own in usage.kinds.items()), reverse=True)
        words = ", ".join(f"{format_size(size)} {KIND_WORDS[kind]}" for size, kind in parts if size)
        alive = np.flatnonzero((usage.timeline.born <= at) & (at < usage.dies))
        if not len(alive):
            return f"{words}."
        largest = alive[size[alive].argmax()]
        operation = structure.born[largest]
        module = structure.modules[operation] or "the model or its loss"
        source = f"{structure.ops[operation]} in {module}"
        return f"{words}. The largest single tensor is {format_size(size[largest])}, from {source}."

    def out_of_memory(
        self, asked: str, needed: int, device: Device | None, smaller_step: str
    ) -> OutOfMemory:
        """The error for a limit that is too low. ``needed`` is the least that would succeed."""
        remedies = [smaller_step] * (device is None or device.update <= device.room)
        without_accumulation = Planner(self.trace, self.loop._replace(accumulate=False))
        if (freed := self.lowest_peak - without_accumulation.lowest_peak) > 0.01 * needed:
            remedies.append(
                f"do without gradient accumulation (accumulate=False), to free {format_size(freed)}"
            )
        if self.trace.gradient_bytes > needed / 4:
            remedies.append("train fewer parameters, as LoRA does")
        if not any(block.can_checkpoint for block in self._structure.blocks):
            remedies.append("name modules to checkpoint with blocks=, as none were found")
        beside = ""
        if device:
            remedies.append("use an optimizer with less state, or shard the model with FSDP2")
            beside = (
                f" Beside it the device holds {format_size(device.weights)} of weights, "
                f"{format_size(device.optimizer_state)} of optimizer state and a reserve of "
                f"{format_size(device.reserve)}, and the optimizer's update needs "
                f"{format_size(device.update)} in the peak's place."
            )
        return OutOfMemory(
            f"No plan fits {asked}. The lowest peak is {format_peak(needed)} ({needed:,} bytes): "
            f"{self.what_fills(self.lowest_choices)}{beside} "
            f"Raise the limit, or {'; or '.join(remedies)}."
        )


class Margin(NamedTuple):
    """The safety margin: a predicted peak may take ``percent`` of a limit, less ``spare``."""

    percent: int
    spare: int

    def peak_within(self, limit: int) -> int:
        return limit * self.percent // 100 - self.spare

    def limit_for(self, peak: int) -> int:
        return -(-(peak + self.spare) * 100 // self.percent)


def margin_of(planner: Planner) -> Margin:
    trace = planner.trace
    spare = _SCALARS + _SCALARS_PER_CALL * len(trace.structure.calls) + trace.allowance
    spare += _SKETCHES * (trace.structure.device == "cuda")
    in_blocks = trace.structure.saved[trace.structure.saver != OUTSIDE]
    if (largest := int(trace.sizes.tensor[in_blocks].max(initial=0))) > _LARGEST_WITHOUT_STRIPES:
        spare += largest // _LEAST_STRIPE_PERIOD
    if planner.loop.shards > 1:  # A collective may hold one more block's weights, at any time.
        owners = trace.structure.resident_block
        spare += int(np.bincount(owners + 1, trace.sizes.resident)[1:].max(initial=0))
    return Margin(100 - sum(_PERCENT_FREE.get(note, 0) for note in trace.notes), spare)


def plan_within(
    planner: Planner,
    limit: int | Device | None,
    notes: Sequence[str] = (),
    smaller_step: str = SMALLER_STEP,
) -> CheckpointPlan:
    """The quickest plan for a peak, for a whole device, or with None for the lowest peak."""
    margin, device = margin_of(planner), None
    if isinstance(limit, Device):
        device, limit = limit, limit.room
        asked = f"a device of {format_size(device.memory)}"
    else:
        limit = margin.limit_for(planner.lowest_peak) if limit is None else limit
        asked = f"a peak of {format_size(limit)}"
    aim = margin.peak_within(limit)
    choices = planner.choices_within(aim)
    if choices is None or (device and device.update > limit):
        raise planner.out_of_memory(
            asked, margin.limit_for(planner.lowest_peak), device, smaller_step
        )
    is_proved = planner.is_best(choices, aim)
    return planner.plan(choices, limit, is_proved=is_proved, device=device, notes=notes)
