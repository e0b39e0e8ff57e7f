"""Whether a set-up fits, and all that follows from the same figures."""

import bisect
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints.choices import Choice
from knaplab.peak.checkpoints.device import (
    CUDA_CONTEXT,
    RESERVE_SHARE,
    Device,
    device_for,
)
from knaplab.peak.checkpoints.limits import margin_of, plan_within
from knaplab.peak.checkpoints.memory import Loop, Usage
from knaplab.peak.checkpoints.optimizers import PAGED, optimizer_named
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planning import Planning
from knaplab.peak.fit.models import Model
from knaplab.peak.fit.question import FEWEST_TOKENS, MOST_BATCH, MOST_DEVICES, Question
from knaplab.problem import summary_html, summary_text
from knaplab.units import format_seconds, format_share, format_size

_USUAL_RANK = 16


class Answer:
    """An estimate for one model and one question. Each figure is computed on first use."""

    def __init__(self, model: Model, question: Question) -> None:
        self.model, self.question = model, question
        record, loop = model.record(question), Loop(question.accumulate, question.devices)
        self.optimizer = optimizer_named(question.optimizer)
        self.planning = Planning(record, loop)
        self._bare = device_for(record, question.memory, self.optimizer, loop)
        self._margin = margin_of(self.planning)
        self._aim = self._margin.peak_within(self._bare.room)

    def but(self, **changes: object) -> "Answer":
        """The answer with some dials turned."""
        return Answer(self.model, replace(self.question, **changes))  # type: ignore[arg-type]

    @property
    def fits_freely(self) -> bool:
        """Whether it fits with no checkpoints."""
        can_update = self._bare.update <= self._bare.room
        return can_update and self.planning.peak_without_checkpoints <= self._aim

    @cached_property
    def fits(self) -> bool:
        if self._bare.update > self._bare.room:
            return False
        return (
            self.fits_freely
            or self.planning.peak_with_every_block <= self._aim
            or self.planning.lowest_peak <= self._aim
        )

    @cached_property
    def _chosen(self) -> list[Choice]:
        """The quickest choices that fit, or else the ones with the lowest peak."""
        within = self.planning.choices_within(self._aim) if self.fits else None
        return self.planning.lowest_choices if within is None else within

    @cached_property
    def usage(self) -> Usage:
        return self.planning.usage(self._chosen)

    @cached_property
    def device(self) -> Device:
        """What the device holds besides the step. Its reserve includes the plan's margin."""
        bare, peak = self._bare, self.usage.peak
        margin = bare.tensor_bytes(self._margin.limit_for(peak)) - bare.tensor_bytes(peak)
        return bare._replace(reserve=bare.reserve + margin)

    @property
    def bytes(self) -> int:
        """The most that tensors take on one device: under the plan, or the lowest plan."""
        return self.device.tensor_bytes(self.usage.peak)

    @property
    def bytes_without_checkpoints(self) -> int:
        return self.device.tensor_bytes(self.planning.peak_without_checkpoints)

    @cached_property
    def recompute(self) -> float:
        """The share of the forward FLOPs that runs twice."""
        return self.planning.recompute(self._chosen)

    @cached_property
    def seconds(self) -> float:
        """An estimate, from fixed prices, of the time that recomputing adds to a step."""
        return self.planning.seconds(self._chosen)

    @cached_property
    def parts(self) -> dict[str, int]:
        """What fills the device at its fullest. With the reserve, they add up to all of it."""
        device, usage = self.device, self.usage
        at = int(usage.total.argmax())
        kinds = {kind: int(own[at]) for kind, own in usage.kinds.items()}
        if device.update > usage.peak:
            gradients = self.planning.record.gradient_bytes // self.question.devices
            kinds = {"gradient": gradients, "temporary": device.update - gradients}
        parts = {
            "weights": device.weights,
            "optimizer state": device.optimizer_state,
            "gradients": kinds["gradient"],
            "activations": kinds.get("saved", 0) + kinds.get("recomputed", 0),
            "temporaries": kinds["temporary"] + device.others,
            "FSDP2 buffers": kinds.get("exchanged", 0),
        }
        return {name: size for name, size in parts.items() if size}

    def plan(self) -> CheckpointPlan:
        """The plan, for `knaplab.pytorch.apply`."""
        if not self.fits:
            raise OutOfMemory(self.sentence())
        return replace(plan_within(self.planning, self._bare), device=self.device)

    @cached_property
    def largest_batch(self) -> int:
        """The largest batch that fits with a plan, or 0 if none does."""
        return _largest(lambda batch: self.but(batch=batch).fits, 1, MOST_BATCH)

    @cached_property
    def nearest_change(self) -> str:
        """The first change that fits, from the least intrusive on."""
        if self.largest_batch:
            return f"a batch of {self.largest_batch:,}"
        changes = self._changes()
        found = next((words for words, change in changes if self._fits_with(change)), None)
        return found or f"a device of {format_size(self._least_memory())}"

    def _changes(self) -> Iterator[tuple[str, dict[str, object]]]:
        question = self.question
        if self.model.most_tokens and not self.model.only_tokens:
            tokens = _largest(lambda n: self.but(tokens=n).fits, FEWEST_TOKENS, question.tokens)
            if tokens >= question.tokens // 8:
                yield f"{tokens:,} tokens", {"tokens": tokens}
        yield "a loop with no gradient accumulation", {"accumulate": False}
        yield "fused AdamW", {"optimizer": "adamw-fused"}
        yield "bfloat16 weights", {"precision": "bf16"}
        yield "8-bit AdamW", {"optimizer": "adamw-8bit"}
        yield f"LoRA of rank {_USUAL_RANK}", {"lora": _USUAL_RANK}
        if question.batch > 1:
            yield f"LoRA of rank {_USUAL_RANK} on a batch of 1", {"lora": _USUAL_RANK, "batch": 1}
        for devices in (2**power for power in range(1, MOST_DEVICES.bit_length() - 5)):
            if devices > question.devices:
                yield f"FSDP2 over {devices} devices", {"devices": devices}

    def _fits_with(self, change: dict[str, object]) -> bool:
        changed = replace(self.question, **change)  # type: ignore[arg-type]
        return self.model.knows(changed) and Answer(self.model, changed).fits

    def _least_memory(self) -> int:
        context = self.device.reserve - int(RESERVE_SHARE * self.question.memory)
        return int(1.005 * (self.bytes + context) / (1 - RESERVE_SHARE))  # Printing rounds.

    def sentence(self, *, with_change: bool = True) -> str:
        """The verdict. The nearest change takes longer to find than the rest."""
        memory, reserve = format_size(self.question.memory), format_size(self.device.reserve)
        needs = f"{format_size(self.bytes)} of tensors and a reserve of {reserve}"
        if self.fits_freely:
            return f"It fits as it is: an estimated {needs}, in {memory}."
        if self.fits:
            work = f"{format_share(self.recompute)} of the forward FLOPs"
            work = work if self.recompute >= 1e-5 else "only cheap operations"
            return (
                f"It fits with {work} recomputed: an estimated {needs}, in {memory}, "
                f"for about {format_seconds(self.seconds)} more a step."
            )
        largest = sorted(self.parts.items(), key=lambda part: -part[1])[:3]
        mostly = ", ".join(f"{name} {format_size(size)}" for name, size in largest)
        change = f"; the nearest change that fits is {self.nearest_change}" if with_change else ""
        return (
            f"It does not fit in {memory}: "
            f"it needs at least an estimated {needs} ({mostly}){change}."
        )

    def assumptions(self) -> list[str]:
        record, question, optimizer = self.planning.record, self.question, self.optimizer
        trained = record.parameters(trainable=True)
        width = record.gradient_bytes // max(trained, 1)
        frozen = record.parameters() - trained
        state = optimizer.state_bytes(record) / max(trained, 1)
        is_gpu = question.kernels == "cuda"
        context = f", and {format_size(CUDA_CONTEXT)} for CUDA itself" if is_gpu else ""
        lines = [
            f"{self.model.architecture} from transformers in eager mode, with its own loss, no "
            "padding, and its outputs kept until the step ends.",
            f"{trained:,} trained weights take {width} bytes each, {width} more for a gradient, "
            f"and {state:.2g} for the state of {optimizer.label}.",
            *[PAGED] * optimizer.is_paged,
        ]
        if frozen:
            each = (record.weight_bytes - record.gradient_bytes) // frozen
            lora = (
                f" LoRA of rank {question.lora} is peft's, on every linear layer."
                if question.lora
                else ""
            )
            lines.append(f"{frozen:,} frozen weights take {each} bytes each.{lora}")
        if question.precision == "mixed":
            lines.append("The forward pass runs under bfloat16 autocast.")
        if question.accumulate:
            lines.append("Gradients accumulate over batches, so they are in memory throughout.")
        if question.devices > 1:
            lines.append(
                f"FSDP2 shards each block over {question.devices} devices, and gathers weights in "
                "their own precision. The batch and every figure are for one device."
            )
        kernels = (
            []
            if is_gpu
            else ["Operators are the CPU's, whose attention keeps its scores under dropout."]
        )
        reserve = (
            f"The reserve is {RESERVE_SHARE:.0%} of the device, for fragmentation{context}. It "
            f"includes a margin of {format_size(self.device.reserve - self._bare.reserve)} for "
            "what the estimate may miss."
        )
        return [*lines, *kernels, *record.notes, reserve]

    def snippet(self) -> str:
        """The call that plans the same set-up on the user's own model."""
        question, model = self.question, self.model
        shape = (
            f"{question.batch:,} x {question.tokens:,} tokens"
            if model.most_tokens
            else f"{question.batch:,} images"
        )
        weights = "bfloat16" if question.precision == "bf16" else "float32"
        about = [f"{model.architecture} with {weights} weights"]
        about += (
            [f'peft.LoraConfig(r={question.lora}, target_modules="all-linear")']
            if question.lora
            else []
        )
        about += [f"fully_shard over {question.devices} devices"] if question.devices > 1 else []
        exact = format_size(question.memory)
        memory = exact if replace(question, memory=exact) == question else f"{question.memory} B"  # type: ignore[arg-type]
        options = f"memory={json.dumps(memory)}, optimizer={json.dumps(question.optimizer)}"
        if not question.accumulate:
            options += ", accumulate=False"
        call = f"plan = kt.checkpoint(model, batch, {options})"
        imports = "import knaplab.pytorch as kt"
        if question.precision == "mixed":
            imports = f"import torch\n{imports}"
            call = f'with torch.autocast("{question.kernels}", torch.bfloat16):\n    {call}'
        return f"{imports}\n\n# model: {', '.join(about)}\n# batch: {shape}, with labels\n{call}"

    def _summary(self) -> dict[str, str]:
        return {"model": self.model.title, "verdict": self.sentence()}

    def __repr__(self) -> str:
        return summary_text("Answer", self._summary())

    def _repr_html_(self) -> str:
        return summary_html("Answer", self._summary())


def _largest(fits: Callable[[int], bool], low: int, high: int) -> int:
    """The largest number in a range that fits, or 0. Small ones are tried first."""
    if not fits(low):
        return 0
    while low < high and fits(doubled := min(2 * low, high)):
        low = doubled
    between = range(low + 1, min(2 * low, high))
    return low + bisect.bisect_left(between, True, key=lambda number: not fits(number))
