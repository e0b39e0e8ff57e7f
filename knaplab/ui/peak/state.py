"""A step's curve of plans, the limit that the user has chosen on it, and the device."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from traitlets import Int, Unicode

from knaplab.formats.files import naming
from knaplab.peak import Step
from knaplab.peak.checkpoints.device import OPTIMIZERS, Device, Optimizer, reserve_of
from knaplab.peak.graph.saved_set import PeakPlan, checkpoint_blocks
from knaplab.peak.graph.searching import CURVE_MOVES, CURVE_POINTS, Search, undominated
from knaplab.peak.graph.step import example_step, parse_step, step_names
from knaplab.ui.shared import fields
from knaplab.ui.shared.fields import format_peak, read_card, read_limit, round_up
from knaplab.ui.shared.panel_state import PanelState
from knaplab.units import format_size, parse_size

OWN = "your step"
# A link names an optimizer by the tensors that it keeps for each gradient.
_BY_TENSORS = {0: OPTIMIZERS["sgd"], 1: OPTIMIZERS["sgd-momentum"], 2: OPTIMIZERS["adam"]}


class PeakSurvey:
    """All that is known of one step. A search in another thread adds to `found`."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.searcher = Search(step, CURVE_MOVES)
        self.stock = self.searcher.stock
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

    DIALS = ("source", "limit_text", "optimizer_tensors", "device")
    SUBJECT = "source"

    source = Unicode()
    limit_text = Unicode()
    optimizer_tensors = Int(2)
    device = Unicode()

    survey: PeakSurvey
    limit: int
    capacity: int

    def __init__(self, step: Step | None = None) -> None:
        super().__init__()
        if step is not None and not isinstance(step, Step):
            raise TypeError(f"step is {step!r:.60}: give a Step, such as capture(...).steps[0].")
        self._surveys = {} if step is None else {OWN: PeakSurvey(step)}
        self._limits: dict[PeakSurvey, str] = {}
        self._opened: PeakSurvey | None = None
        self._suggested_device = ""
        self.turn(source="small-llama" if step is None else OWN)

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        if dial == "optimizer_tensors":
            return [(optimizer.label, tensors) for tensors, optimizer in _BY_TENSORS.items()]
        if dial != "source":
            return ()
        own = self._surveys.get(OWN)
        bundled = [(example_step(name).title, name) for name in step_names()]
        return (
            [(f"Your step: {own.step.title[:60]}".rstrip(": "), OWN), *bundled] if own else bundled
        )

    def turn(self, **dials: Any) -> None:
        """Each step keeps its own limit. The device size follows the step until one is typed."""
        self.set_quietly(**dials)
        if self.source not in self._surveys:
            self._surveys[self.source] = PeakSurvey(example_step(self.source))
        survey = self.survey = self._surveys[self.source]
        is_new, self._opened = survey is not self._opened, survey
        if is_new:
            opening = int((2 * survey.curve[0].peak + survey.curve[-1].peak) / 3)
            if "limit_text" not in dials:
                self.set_quietly(limit_text=self._limits.get(survey, format_peak(opening)))
            if self.device == self._suggested_device and "device" not in dials:
                self._suggested_device = format_size(self._smallest_device(opening))
                self.set_quietly(device=self._suggested_device)
        self._limits[survey] = self.limit_text
        super().turn()
        if is_new:
            self.search()

    def read(self) -> None:
        self.limit = read_limit(self.limit_text)
        self.capacity = read_card(self.device, "Device size").memory

    def upload(self, name: str, data: bytes) -> None:
        with naming(name):
            step = parse_step(data)
        self._surveys[OWN] = PeakSurvey(replace(step, title=step.title or name))
        self.turn(source=OWN)

    @property
    def plan(self) -> PeakPlan:
        curve = self.survey.curve
        return [curve[0], *(plan for plan in curve if plan.peak <= self.limit)][-1]

    @property
    def optimizer(self) -> Optimizer:
        return _BY_TENSORS[self.optimizer_tensors]

    def gpu(self, memory: int) -> Device:
        """What a GPU of this size holds besides the step. A step does not list its inputs."""
        step, optimizer = self.survey.step, self.optimizer
        return Device(
            memory,
            weights=step.parameter_bytes,
            optimizer_state=int(optimizer.state * step.gradient_bytes),
            others=0,
            update=int((1 + optimizer.together) * step.gradient_bytes),
            reserve=reserve_of(memory, "cuda"),
        )

    def _smallest_device(self, peak: int) -> int:
        """The first size with one leading digit, such as 80 GB, that holds this peak."""
        gpu = self.gpu(0)
        while gpu.room < max(peak, gpu.update):
            gpu = self.gpu(round_up(gpu.tensor_bytes(peak) + gpu.reserve, digits=1))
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
