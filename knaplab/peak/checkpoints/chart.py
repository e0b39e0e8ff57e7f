"""The chart of a checkpointed step's memory, for a plan and for "Will it fit?"."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from knaplab.experiments.display import style
from knaplab.experiments.display.style import Figure
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.simulation import Usage
from knaplab.peak.memory_charts import stacked_timeline
from knaplab.units import format_size

UPDATE = "optimizer's update"
_UPDATE_SHARE = 0.1  # Of the timeline's width.


@dataclass(frozen=True, eq=False)
class StepChart:
    """Draws a simulated step. It is large, so a copy of a plan shares it and a pickle drops it."""

    usage: Usage

    def __deepcopy__(self, _: object) -> "StepChart":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def within(self, limit: int) -> Figure:
        """What the step allocates, against a limit on its peak."""
        return stacked_timeline(
            "Memory through a step (predicted)",
            {kind: own for kind, own in self.usage.kinds.items() if own.any()},
            self.usage.timeline.backward_start,
            self._describe,
            limit,
            0,
            "limit",
            lambda peak: f"peak {format_size(peak)}",
        )

    def on(self, device: Device, gradient_bytes: int, name: str = "") -> Figure:
        """All of a device, through both passes and the optimizer's update."""
        usage, count = self.usage, self.usage.timeline.count
        is_update = np.arange(int(count * (1 + _UPDATE_SHARE))) >= count
        constant = {
            "reserve": device.reserve,
            "weights": device.weights,
            "optimizer state": device.optimizer_state,
            "other buffers": device.others,
        }
        kinds = {name: np.full(len(is_update), size) for name, size in constant.items()}
        kinds |= {kind: np.pad(own, (0, is_update.sum())) for kind, own in usage.kinds.items()}
        kinds["gradient"][is_update] = gradient_bytes
        kinds[UPDATE] = is_update * (device.update - gradient_bytes)
        figure = stacked_timeline(
            "The device through a step (estimate)",
            {kind: own for kind, own in kinds.items() if own.any()},
            usage.timeline.backward_start,
            self._describe,
            device.memory,
            device.memory,
            name or "device",
            lambda peak: f"{format_size(peak)} in all",
        )
        figure["layout"]["shapes"].append(style.rule("x", count, "update"))
        return figure

    def _describe(self, position: int) -> str:
        timeline, structure = self.usage.timeline, self.usage.timeline.structure
        if position >= timeline.count:
            return f"the {UPDATE}"
        op = int(np.searchsorted(timeline.of_operation, position, "right")) - 1
        return f"{structure.ops[op]} in {structure.modules[op] or 'the loss'}"
