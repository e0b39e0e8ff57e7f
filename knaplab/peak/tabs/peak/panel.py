"""The Peak tab."""

import json

import ipywidgets as widgets

from knaplab.display import markup
from knaplab.peak import Plan, Step
from knaplab.peak.catalogue import MODELS
from knaplab.peak.tabs.peak import charts
from knaplab.peak.tabs.peak.state import OWN, PeakState
from knaplab.ui.shared.browser import Chart, Upload
from knaplab.ui.shared.controls import (
    Dial,
    Panel,
    box,
    button,
    choice,
    results,
    set_visible,
    text,
)
from knaplab.units import format_share, format_size

_PRECISIONS = {
    "fp32": "float32",
    "bf16": "16 bits (float32 weights and moments would take twice as much)",
}
_LIMIT_HINT = "The most that one forward and backward pass may allocate, such as 6 GiB"


class PeakPanel(Panel):
    """Drag a limit on a training step's peak. With no step, a bundled one."""

    ABOUT = (
        "For the lowest peaks, torch.compile can plan every tensor of a step. Drag a limit on the "
        "peak, and compare the result with PyTorch's own budgets."
    )
    NOTEBOOK = "06_peak.ipynb"

    def __init__(self, step: Step | None = None) -> None:
        super().__init__()
        state = self.state = PeakState(step)
        self._dial = Dial(state, "limit_text", "Peak limit", _LIMIT_HINT, format_size)
        self._stop = button(state, "Stop", "Keep the plans found so far", state.stop, "small")
        self._resume = button(state, "Search on", "Finish the curve", state.search, "small")
        self._status, self._figures, self._notes, self._snippet = (widgets.HTML() for _ in range(4))
        self._timeline, self._curve, self._alive, self._device = (Chart() for _ in range(4))
        self._shown: tuple[object, ...] = ()
        fields = box(
            "fields",
            choice(state, "source", "Training step", "A real model's step"),
            choice(state, "optimizer_tensors", "Optimizer", "Its state"),
            text(state, "device", "Device size", "The memory of your device, such as 80 GB"),
        )
        hint = "Set the limit to what the parameters and the optimizer leave free"
        fit = button(state, "Fit the device", hint, state.fit_device, "small")
        upload = Upload(state, state.upload, "A file from knaplab capture --step", "Upload a step")
        actions = box("row", fit, upload, self._stop, self._resume, self._status)
        self.show(
            state,
            self._draw,
            box("card", fields, self._dial, actions),
            results(
                state,
                self._figures,
                box("columns", self._timeline, self._curve),
                self._notes,
                box("columns", self._alive, box("stack", self._device, self._snippet)),
            ),
        )

    @property
    def limit(self) -> int:
        """The chosen limit in bytes. Set it to a number or a size such as "6 GiB"."""
        return self.state.limit

    @limit.setter
    def limit(self, limit: float | str) -> None:
        self.state.move(limit)

    def _draw(self) -> None:
        state, survey = self.state, self.state.survey
        # The slider's ends stay put while the search goes on.
        low = min(plan.peak for plan in survey.searcher.starts) * 2 // 3
        self._dial.point_at(state.limit, low, 1.01 * survey.searcher.fastest.peak + 1)
        set_visible(self._stop, state.running)
        set_visible(self._resume, not state.running and survey.progress < 1)
        if state.running:
            self._status.value = markup.progress(
                "Stopping" if state.is_stopping else "Searching for plans", survey.progress
            )
        else:
            stopped = f"Stopped with {survey.progress:.0%} of the curve searched."
            self._status.value = markup.paragraph(stopped if survey.progress < 1 else "")
        shown = (
            survey,
            len(survey.found),
            state.limit,
            state.capacity,
            state.optimizer_bytes,
            state.fault,
        )
        if shown != self._shown:
            self._shown = shown
            self._draw_plan(state.plan)

    def _draw_plan(self, plan: Plan) -> None:
        state, survey, step, line = self.state, self.state.survey, plan.step, plan.timeline()
        top = min(start.peak for start in survey.searcher.starts if not start.flops)
        self._timeline.figure = charts.timeline(step, line, state.limit, top)
        self._curve.figure = charts.tradeoff(survey.curve, survey.stock, survey.checkpoint, plan)
        self._alive.figure = charts.alive(line)
        self._device.figure = charts.device(
            step.parameter_bytes, state.optimizer_bytes, plan.peak, state.capacity
        )
        self._figures.value = markup.tiles(self._headlines(plan))
        self._notes.value = self._remarks(plan)
        backend = step.about.get("backend", "inductor")
        call = f'kt.compile(model, peak="{state.limit} B", backend={json.dumps(backend)})'
        fits = plan.peak <= state.limit
        source = f"import knaplab.pytorch as kt\n\nstep = {call}"
        self._snippet.value = markup.code(source if fits and not state.fault else "")

    def _headlines(self, plan: Plan) -> list[tuple[str, str, str]]:
        state, survey = self.state, self.state.survey
        total = plan.step.parameter_bytes + state.optimizer_bytes + plan.peak
        spare = state.capacity - total
        room = f"{format_size(abs(spare))} {'to spare' if spare >= 0 else 'too much'}"
        tiles = [
            ("Simulated peak", format_size(plan.peak), f"{len(plan.saved):,} tensors saved"),
            ("Recomputed", format_share(plan.recompute), "of the forward FLOPs"),
        ]
        if survey.stock:
            tiles.append(self._rival("PyTorch's best budget", [*survey.stock.values()]))
        if survey.checkpoint:
            tiles.append(self._rival("Block checkpoints", [survey.checkpoint]))
        return [*tiles, ("On the device", format_size(total), room)]

    def _rival(self, name: str, plans: list[Plan]) -> tuple[str, str, str]:
        fitting = [plan for plan in plans if plan.peak <= self.state.limit]
        if not fitting:
            return name, "does not fit", f"needs {format_size(min(p.peak for p in plans))}"
        best = min(fitting, key=lambda plan: (plan.flops, plan.peak))
        return name, format_share(best.recompute), f"at a peak of {format_size(best.peak)}"

    def _remarks(self, plan: Plan) -> str:
        step, warning = plan.step, ""
        if plan.peak > self.state.limit:
            warning = (
                f"No plan found fits in {format_size(self.state.limit)}. This is the lowest, at "
                f"{format_size(plan.peak)}; the gradients alone take "
                f"{format_size(step.gradient_bytes)}."
            )
        notes = ["The search is a heuristic: a better plan may exist."]
        entry = MODELS.get(self.state.source)
        precision = _PRECISIONS[entry.precision] if entry else "the step's own precision"
        notes.append(
            f"The device's total assumes weights, gradients and optimizer state "
            f"all in {precision}, "
            "with no accumulation and no reserve."
        )
        if self.state.source != OWN:
            notes.append(markup.CPU_GRAPH)
        if step.stock:
            notes.append(
                "PyTorch's plans are shown with attention priced by its FLOPs, and with any "
                "dropout masks kept."
            )
        if step.about.get("workspaces") == "not counted":
            notes.append("This step was traced without data, so kernels' workspaces are left out.")
        if inputs := step.about.get("inputs"):
            notes.append(f"Inputs: {inputs}.")
        return markup.paragraph(warning, "warning") + markup.paragraph(" ".join(notes))
