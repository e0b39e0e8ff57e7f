"""From a record and a limit to a plan, with the margins that every plan leaves free."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planning import Planning
from knaplab.peak.checkpoints.record import ESTIMATED, ON_DATA
from knaplab.units import format_size

_SCALARS, _SCALARS_PER_CALL = 2048, 128  # Bytes that no operator shows.
_PERCENT_FREE = {ON_DATA: 3, ESTIMATED: 1}  # Where a record is less sure.


class Margin(NamedTuple):
    """A predicted peak may take ``percent`` of a limit, less ``spare`` bytes."""

    percent: int
    spare: int

    def peak_within(self, limit: int) -> int:
        return limit * self.percent // 100 - self.spare

    def limit_for(self, peak: int) -> int:
        return -(-(peak + self.spare) * 100 // self.percent)


def margin_of(planning: Planning) -> Margin:
    record = planning.record
    spare = _SCALARS + _SCALARS_PER_CALL * len(record.structure.calls)
    if planning.loop.shards > 1:  # A collective may hold one more block's weights, at any moment.
        owners = record.structure.resident_block
        spare += int(np.bincount(owners + 1, record.sizes.resident)[1:].max(initial=0))
    return Margin(100 - sum(_PERCENT_FREE.get(note, 0) for note in record.notes), spare)


def plan_within(
    planning: Planning, limit: int | Device | None, notes: Sequence[str] = ()
) -> CheckpointPlan:
    """The quickest plan for a peak, for a whole device, or with None for the lowest peak."""
    margin, device = margin_of(planning), None
    if isinstance(limit, Device):
        device, limit = limit, limit.room
        asked = f"a device of {format_size(device.memory)}"
    else:
        limit = margin.limit_for(planning.lowest_peak) if limit is None else limit
        asked = f"a peak of {format_size(limit)}"
    aim = margin.peak_within(limit)
    choices = planning.choices_within(aim)
    if choices is None or (device and device.update > limit):
        raise planning.out_of_memory(asked, margin.limit_for(planning.lowest_peak), device)
    is_proved = planning.is_best(choices, aim)
    return planning.plan(choices, limit, is_proved=is_proved, device=device, notes=notes)
