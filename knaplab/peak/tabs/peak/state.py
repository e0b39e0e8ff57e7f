"""A step's curve of plans, the limit that the user has chosen on it, and the device."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from traitlets import Int, Unicode

from knaplab.formats.reader import naming
from knaplab.peak import Plan, Step
from knaplab.peak.graph.bundled import example_step, step_names
from knaplab.peak.graph.files import parse_step
from knaplab.peak.graph.searching import CURVE_MOVES, CURVE_POINTS, Search, undominated
from knaplab.peak.graph.structure import checkpoint_blocks
from knaplab.ui.shared import fields
from knaplab.ui.shared.state import State
from knaplab.units import format_size, parse_size

OWN = "your step"
OPTIMIZERS = {"SGD": 0, "SGD with momentum": 1, "Adam": 2}  # Tensors kept for each gradient.


class Survey:
    """All that is known of one step. A search in another thread adds to `found`."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.searcher = Search(step, CURVE_MOVES)
        self.stock = self.searcher.stock
        self.checkpoint = checkpoint_blocks(step)
        self.found: list[Plan] = []
        self.sweep = self.searcher.sweep(CURVE_POINTS)

    @property
    def curve(self) -> list[Plan]:
        """The best plans so far. The starting plans stand in until the search improves on them."""
        return undominated(self.searcher.starts + self.found)

    @property
    def progress(self) -> float:
        return len(self.found) / CURVE_POINTS


class PeakState(State):
    """``plan`` is the best on the curve within ``limit``, or the lowest if none is."""

    DIALS = ("source", "limit_text", "optimizer_tensors", "device")
    SUBJECT = "source"

    source = Unicode()
    limit_text = Unicode()
    optimizer_tensors = Int(OPTIMIZERS["Adam"])
    device = Unicode()

    survey: Survey
    limit: int
    capacity: int

    def __init__(self, step: Step | None = None) -> None:
        super().__init__()
        if step is not None and not isinstance(step, Step):
            raise TypeError(f"step is {step!r:.60}: give a Step, such as capture(...).steps[0].")
        self._surveys = {} if step is None else {OWN: Survey(step)}
        self._limits: dict[Survey, str] = {}
        self._opened: Survey | None = None
        self._suggested_device = ""
        self.turn(source="small-llama" if step is None else OWN)

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        if dial != "source":
            return list(OPTIMIZERS.items()) if dial == "optimizer_tensors" else ()
        own = self._surveys.get(OWN)
        bundled = [(example_step(name).title, name) for name in step_names()]
        return (
            [(f"Your step: {own.step.title[:60]}".rstrip(": "), OWN), *bundled] if own else bundled
        )

    def turn(self, **dials: Any) -> None:
        """Each step keeps its own limit. The device size follows the step until one is typed."""
        self.set_quietly(**dials)
        if self.source not in self._surveys:
            self._surveys[self.source] = Survey(example_step(self.source))
        survey = self.survey = self._surveys[self.source]
        is_new, self._opened = survey is not self._opened, survey
        if is_new:
            opening = int((2 * survey.curve[0].peak + survey.curve[-1].peak) / 3)
            if "limit_text" not in dials:
                self.set_quietly(limit_text=self._limits.get(survey, format_size(opening)))
            if self.device == self._suggested_device and "device" not in dials:
                needed = survey.step.parameter_bytes + self.optimizer_bytes + opening
                self._suggested_device = format_size(_round_up(needed))
                self.set_quietly(device=self._suggested_device)
        self._limits[survey] = self.limit_text
        super().turn()
        if is_new:
            self.search()

    def read(self) -> None:
        self.limit = int(fields.size(self.limit_text, "Peak limit"))
        self.capacity = int(fields.size(self.device, "Device size"))

    def upload(self, name: str, data: bytes) -> None:
        with naming(name):
            step = parse_step(data)
        self._surveys[OWN] = Survey(replace(step, title=step.title or name))
        self.turn(source=OWN)

    @property
    def plan(self) -> Plan:
        curve = self.survey.curve
        return [curve[0], *(plan for plan in curve if plan.peak <= self.limit)][-1]

    @property
    def optimizer_bytes(self) -> int:
        return self.optimizer_tensors * self.survey.step.gradient_bytes

    def move(self, limit: float | str) -> None:
        """Choose a limit: bytes, or a size such as "6 GiB"."""
        self.turn(limit_text=fields.size_text(int(parse_size(limit, "Peak limit"))))

    def fit_device(self) -> None:
        """Set the limit to what the parameters and the optimizer leave of the device."""
        self.check_dials()
        fixed = self.survey.step.parameter_bytes + self.optimizer_bytes
        if fixed >= self.capacity:
            raise ValueError(
                f"Parameters and optimizer state alone take {format_size(fixed)}, more than the "
                f"device's {format_size(self.capacity)}."
            )
        self.move(self.capacity - fixed)

    def search(self) -> None:
        """Carry on with the curve: in the background where there is an event loop, else now."""

        def work() -> None:
            # The step is looked up each time, so a search follows the user to another model.
            while not self.cancel.is_set() and (survey := self.survey).progress < 1:
                survey.found += itertools.islice(survey.sweep, 1)

        def resume() -> None:
            if not self.cancel.is_set() and self.survey.progress < 1:
                asyncio.get_running_loop().call_soon(self.search)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            work()
            self.changed()
        else:
            self.start(work, after=resume)


def _round_up(size: int) -> int:
    """The next size with one leading digit, such as 80 GB."""
    power = 10 ** int(math.log10(max(size, 1)))
    return int(-(-size // power) * power)
