"""The Peak tab's step, its curve of plans, the chosen limit and the device."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from traitlets import Int, Unicode

from knaplab.formats.files import naming
from knaplab.peak import Step
from knaplab.peak.checkpoints.device import OPTIMIZERS, Device, Residents, device_for
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.graph.saved_set import PeakPlan, checkpoint_blocks
from knaplab.peak.graph.searching import CURVE_MOVES, CURVE_POINTS, Search, undominated
from knaplab.peak.graph.step import example_step, parse_step, step_names
from knaplab.ui.shared import fields
from knaplab.ui.shared.fields import read_card, read_limit
from knaplab.ui.shared.panel_state import PanelState, has_event_loop
from knaplab.units import format_peak, format_size, parse_size, round_up

OWN = "your step"
# A link names an optimizer by the tensors that it keeps for each gradient.
_BY_TENSORS = {0: OPTIMIZERS["sgd"], 1: OPTIMIZERS["sgd-momentum"], 2: OPTIMIZERS["adam"]}


class CurveSearch:
    """The search for one step's curve. Another thread adds plans to ``found``."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.searcher = Search(step, CURVE_MOVES)
        self.checkpoint = checkpoint_blocks(step)
        self.found: list[PeakPlan] = []
        self.sweep = self.searcher.sweep(CURVE_POINTS)

    @property
    def curve(self) -> list[PeakPlan]:
        """The best plans so far. The starting plans stand in until the search improves on them."""
        return undominated(self.searcher.starts + self.found)

    @property
    def progress(self) -> float:
        return len(self.found) / CURVE_POINTS


class PeakState(PanelState):
    """``plan`` is the best on the curve within ``limit``, or the lowest if none is."""

    SUBJECT = "source"

    source = Unicode()
    limit_text = Unicode()
    optimizer_tensors = Int(2)
    device = Unicode()

    curve_search: CurveSearch
    limit: int
    capacity: int

    def __init__(self, step: Step | None = None) -> None:
        super().__init__()
        if step is not None and not isinstance(step, Step):
            raise TypeError(f"step is {step!r:.60}: give a Step, such as capture(...).steps[0].")
        self._searches = {} if step is None else {OWN: CurveSearch(step)}
        self._limits: dict[CurveSearch, str] = {}
        self._opened: CurveSearch | None = None
        self._suggested_device = ""
        self.turn(source="small-llama" if step is None else OWN)

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        if dial == "optimizer_tensors":
            return [(optimizer.label, tensors) for tensors, optimizer in _BY_TENSORS.items()]
        if dial != "source":
            return ()
        own = self._searches.get(OWN)
        bundled = [(example_step(name).title, name) for name in step_names()]
        return (
            [(f"Your step: {own.step.title[:60]}".rstrip(": "), OWN), *bundled] if own else bundled
        )

    def turn(self, **dials: Any) -> None:
        """Each step keeps its own limit. The device size follows the step until one is typed."""
        self.set_quietly(**dials)
        if self.source not in self._searches:
            self._searches[self.source] = CurveSearch(example_step(self.source))
        curve_search = self.curve_search = self._searches[self.source]
        is_new, self._opened = curve_search is not self._opened, curve_search
        if is_new:
            initial = int((2 * curve_search.curve[0].peak + curve_search.curve[-1].peak) / 3)
            if "limit_text" not in dials:
                self.set_quietly(limit_text=self._limits.get(curve_search, format_peak(initial)))
            if self.device == self._suggested_device and "device" not in dials:
                self._suggested_device = format_size(self._smallest_device(initial))
                self.set_quietly(device=self._suggested_device)
        self._limits[curve_search] = self.limit_text
        super().turn()
        if is_new:
            self.search()

    def read(self) -> None:
        self.limit = read_limit(self.limit_text)
        self.capacity = read_card(self.device, "Device size").memory

    def upload(self, name: str, data: bytes) -> None:
        with naming(name):
            step = parse_step(data)
        self._searches[OWN] = CurveSearch(replace(step, title=step.title or name))
        self.turn(source=OWN)

    @property
    def plan(self) -> PeakPlan:
        curve = self.curve_search.curve
        return [curve[0], *(plan for plan in curve if plan.peak <= self.limit)][-1]

    def gpu(self, memory: int) -> Device:
        """What a GPU of this size holds besides the step. A step does not list its inputs."""
        step = self.curve_search.step
        residents = Residents("cuda", step.parameter_bytes, 0, np.array([step.gradient_bytes]))
        return device_for(residents, memory, _BY_TENSORS[self.optimizer_tensors], Loop())

    def _smallest_device(self, peak: int) -> int:
        """The first size with one leading digit, such as 80 GB, that holds this peak."""
        gpu = self.gpu(0)
        while gpu.room < max(peak, gpu.update):
            gpu = self.gpu(round_up(gpu.total(peak), digits=1))
        return gpu.memory

    def move(self, limit: float | str) -> None:
        """Choose a limit: bytes, or a size such as "6 GiB"."""
        size = read_limit(limit) if isinstance(limit, str) else parse_size(limit, "Peak limit")
        self.turn(limit_text=fields.size_text(int(size)))

    def fit_device(self) -> None:
        """Set the limit to what the parameters, the optimizer and the reserve leave."""
        self.check_dials()
        gpu = self.gpu(self.capacity)
        if gpu.room < gpu.update:
            raise ValueError(f"No limit fits: the optimizer's update alone needs {gpu.words(0)}.")
        self.move(gpu.room)

    def search(self) -> None:
        """Continue the search: in the background, or at once if there is no event loop."""

        def work() -> None:
            # The step is looked up each time, so a search follows the user to another model.
            while not self.cancel.is_set() and (curve_search := self.curve_search).progress < 1:
                curve_search.found += itertools.islice(curve_search.sweep, 1)

        def resume(_: None) -> None:
            if not self.cancel.is_set() and self.curve_search.progress < 1:
                asyncio.get_running_loop().call_soon(self.search)

        if has_event_loop():
            self.start(work, after=resume)
        else:
            work()
            self.changed()
