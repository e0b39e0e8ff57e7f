"""The search for one record's choices, and those choices as a plan or as a reason for none."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from knaplab.errors import OutOfMemory
from knaplab.peak.arrays import Ints
from knaplab.peak.checkpoints import choosing
from knaplab.peak.checkpoints.choices import Choice, Keep, Recompute
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.memory import Loop, Usage, simulate
from knaplab.peak.checkpoints.menus import Menu, everything, menus_of
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan, Identity
from knaplab.peak.checkpoints.points import item_name, points_of
from knaplab.peak.checkpoints.record import Record
from knaplab.problem import Problem, Status
from knaplab.units import format_size


class Planning:
    """One record in one loop, at any number of limits."""

    def __init__(self, record: Record, loop: Loop) -> None:
        self.record, self.loop, self._structure = record, loop, record.structure
        self.no_checkpoints: list[Choice] = [Keep()] * len(self._structure.blocks)
        self.every_block = everything(self._structure)
        self.every_second_block = [
            c if n % 2 == 0 else Keep() for n, c in enumerate(self.every_block)
        ]

    @cached_property
    def menus(self) -> list[Menu]:
        return menus_of(self.record, self.loop) if self._structure.calls else []

    @cached_property
    def peak_without_checkpoints(self) -> int:
        return self.usage(self.no_checkpoints).peak

    @cached_property
    def _with_every_block(self) -> Ints:
        return self.usage(self.every_block).total

    @cached_property
    def peak_with_every_block(self) -> int:
        return int(self._with_every_block.max())

    @cached_property
    def peak_between_passes(self) -> int:
        """The most memory between the blocks' two passes, with every block checkpointed."""
        calls = self._structure.calls
        replays = [call.replay for call in calls if call.replay >= 0]
        moments = [calls[-1].end, min(replays)] if replays else [0, -1]
        start, stop = points_of(self._structure).of_moment[moments]
        return int(self._with_every_block[start:stop].max(initial=0))

    @cached_property
    def lowest_choices(self) -> list[Choice]:
        """Those with the lowest peak, which is never above that of every block."""
        candidates = [self.no_checkpoints, self.every_block]
        if self.menus and len({call.block for call in self._structure.calls}) == len(self.menus):
            picks = choosing.estimate(self.menus, choosing.lowest_limit(self.menus))
            candidates += [self._choices(picks)] if picks else []
        return min(candidates, key=lambda choices: self.usage(choices).peak)

    @cached_property
    def lowest_peak(self) -> int:
        """The least limit for which `choices_within` finds choices."""
        return self.usage(self.lowest_choices).peak

    def usage(self, choices: Sequence[Choice]) -> Usage:
        return simulate(self.record, choices, self.loop)

    def choices_within(self, limit: int, *, quickly: bool = False) -> list[Choice] | None:
        """The quickest choices that fit, or None if there are none."""
        if self.peak_without_checkpoints <= limit:
            return self.no_checkpoints
        blocks, aim = [call.block for call in self._structure.calls], limit
        # The menus take calls to nest. Where a model's do not, the simulation has the last word.
        for _ in range(3 if self.menus else 0):
            if quickly:
                picks = choosing.estimate(self.menus, aim)
            else:
                picks = choosing.choose(self.menus, blocks, aim)
            if picks is None:
                break
            choices = self._choices(picks)
            if (excess := self.usage(choices).peak - limit) <= 0:
                return choices
            aim -= excess
        return self.lowest_choices if self.lowest_peak <= limit else None

    def is_best(self, choices: Sequence[Choice], limit: int) -> bool:
        """Whether these choices, which fit the limit, are proved to be the quickest that do."""
        if list(choices) == self.no_checkpoints:
            return True
        blocks = [call.block for call in self._structure.calls]
        picks = [pick for _, pick in self._picked(choices)]
        return len(set(blocks)) == len(blocks) and choosing.is_best(self.menus, picks, limit)

    def _choices(self, picks: choosing.Picks) -> list[Choice]:
        choices = list(self.no_checkpoints)
        for call, menu, pick in zip(self._structure.calls, self.menus, picks, strict=True):
            choices[call.block] = menu.choices[pick]
        return choices

    def recompute(self, choices: Sequence[Choice]) -> float:
        """The FLOPs that run twice, as a share of one forward pass."""
        flops, points = self.record.sizes.flops, points_of(self._structure)
        repeated = sum(
            int(flops[choices[call.block].repeated(points, number)].sum())
            for number, call in enumerate(self._structure.calls)
        )
        return repeated / max(1, self.record.forward_flops)

    def seconds(self, choices: Sequence[Choice]) -> float:
        """An estimate of the time that some choices add to a step. The search minimises this."""
        return sum(int(menu.time[pick]) for menu, pick in self._picked(choices)) / 1e9

    def _picked(self, choices: Sequence[Choice]) -> list[tuple[Menu, int]]:
        calls = zip(self._structure.calls, self.menus, strict=True)
        return [(menu, menu.choices.index(choices[call.block])) for call, menu in calls]

    def plan(
        self,
        choices: Sequence[Choice],
        limit: int,
        *,
        is_proved: bool = False,
        device: Device | None = None,
        notes: Sequence[str] = (),
    ) -> CheckpointPlan:
        record, structure, peak = self.record, self._structure, self.usage(choices).peak
        held = sum(int(menu.held[pick]) for menu, pick in self._picked(choices))
        return CheckpointPlan(
            title=record.title,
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
                structure.digest, record.parameters(), record.weight_bytes, record.gradient_bytes
            ),
            device=device,
            problem=self._knapsack(held + limit - peak),
            notes=(*record.notes, *notes),
        )

    def kept(self, plan: CheckpointPlan) -> CheckpointPlan:
        """Another record's plan, with its checkpoints as they are and its figures for this one."""
        offered: list[set[str]] = [set() for _ in plan.blocks]
        for call, span in zip(self._structure.calls, points_of(self._structure).spans, strict=True):
            offered[call.block].update(span.items)
        choices: list[Choice] = [
            Recompute(tuple(name for name in map(item_name, chosen.saved) if name in names))
            if chosen.checkpoint and block.can_checkpoint
            else Keep()
            for chosen, block, names in zip(
                plan.blocks, self._structure.blocks, offered, strict=True
            )
        ]
        return replace(
            plan,
            blocks=self._block_plans(choices),
            peak=self.usage(choices).peak,
            peak_without_checkpoints=self.peak_without_checkpoints,
        )

    def _block_plans(self, choices: Sequence[Choice]) -> tuple[BlockPlan, ...]:
        dimensions = iter(self.record.sizes.dimensions.tolist())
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
        """Each costly operation is an item, and so is all the rest of each block."""
        rows = []
        for call, menu in zip(self._structure.calls, self.menus, strict=True):
            path = self._structure.blocks[call.block].path
            for name, held, spared in menu.items:
                module, _, op = name.rpartition(":")
                rows.append((held, spared, f"{path}.{module}".rstrip("."), op))
            if len(menu.choices) > 1:
                held = int(menu.held[0]) - sum(held for _, held, _ in menu.items)
                spared = int(menu.time[1]) - sum(spared for _, _, spared in menu.items)
                rows.append((max(held, 0), spared, path, "the rest"))
        memory, runtime, modules, ops = zip(*rows, strict=True) if rows else ((),) * 4
        return Problem(
            memory,
            runtime,
            max(budget, 0),
            [f"{module}: {op}" for module, op in zip(modules, ops, strict=True)],
            ops=ops,
            modules=modules,
            title=f"Checkpoints of {self.record.title or 'a model'}",
            runtime_unit="ns",
            about={"runtime": "estimated from fixed prices"},
        )

    def what_fills(self, choices: Sequence[Choice]) -> str:
        """The peak's parts in words, and its largest tensor."""
        usage, structure, size = self.usage(choices), self._structure, self.record.sizes.tensor
        at = int(usage.total.argmax())
        parts = sorted(((int(own[at]), kind) for kind, own in usage.kinds.items()), reverse=True)
        words = ", ".join(f"{format_size(size)} {KIND_WORDS[kind]}" for size, kind in parts if size)
        alive = np.flatnonzero((usage.points.born <= at) & (at < usage.dies))
        if not len(alive):
            return f"{words}."
        largest = alive[size[alive].argmax()]
        moment = structure.born[largest]
        source = (
            f"{structure.ops[moment]} in {structure.modules[moment] or 'the model or its loss'}"
        )
        return f"{words}. The largest single tensor is {format_size(size[largest])}, from {source}."

    def out_of_memory(self, asked: str, needed: int, device: Device | None) -> OutOfMemory:
        """``needed`` is the least peak limit that would succeed."""
        helps = ["use a smaller batch or shorter sequences"]
        freed = (
            self.lowest_peak
            - Planning(self.record, self.loop._replace(accumulate=False)).lowest_peak
        )
        if freed > 0.01 * needed:
            helps.append(
                f"do without gradient accumulation (accumulate=False), to free {format_size(freed)}"
            )
        if self.record.gradient_bytes > needed / 4:
            helps.append("train fewer parameters, as LoRA does")
        if not any(block.can_checkpoint for block in self._structure.blocks):
            helps.append("name modules to checkpoint with blocks=, as none were found")
        beside = ""
        if device:
            helps.append("use an optimizer with less state, or shard the model with FSDP2")
            beside = (
                f" Beside it the device holds {format_size(device.weights)} of weights, "
                f"{format_size(device.optimizer_state)} of optimizer state and a reserve of "
                f"{format_size(device.reserve)}, and the optimizer's update needs "
                f"{format_size(device.update)} in the peak's place."
            )
        return OutOfMemory(
            f"No plan fits {asked}. The lowest peak is {format_size(needed)} ({needed:,} bytes): "
            f"{self.what_fills(self.lowest_choices)}{beside} "
            f"Raise the limit, or {'; or '.join(helps)}."
        )


KIND_WORDS = {
    "gradient": "of gradients",
    "saved": "of saved activations and outputs",
    "recomputed": "of recomputed activations",
    "temporary": "of temporaries",
    "exchanged": "of FSDP2's gathered weights and buffers",
}
