"""The Peak tab: plans for one compiled step under a limit on its peak."""

import json

import ipywidgets as widgets

from knaplab.experiments.display import markup
from knaplab.peak import Step
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.graph.saved_set import PeakPlan
from knaplab.ui.peak import charts
from knaplab.ui.peak.state import PeakState
from knaplab.ui.shared.browser import Chart, Upload
from knaplab.ui.shared.controls import Dial, box, button, choice, results, set_visible, text
from knaplab.ui.shared.fields import has_unit
from knaplab.ui.shared.panel import Panel, PanelValue
from knaplab.units import format_peak, format_share, format_size

_PRECISIONS = {
    "fp32": "float32",
    "bf16": "16 bits (float32 weights and moments would take twice as much)",
}
_LIMIT_HINT = "The most that one forward and backward pass may allocate, such as 6 GiB"


class PeakPanel(Panel):
    """Drag a limit on a training step's peak. With no step, a bundled one."""

    ABOUT = (
        "Under torch.compile, every tensor of a step can be planned. Drag a limit on the peak, and "
        "compare the result with PyTorch's own budgets."
    )
    NOTEBOOK = "11_peak.ipynb"

    limit = PanelValue(
        'The chosen limit in bytes. Set it to a number or a size such as "6 GiB".',
        lambda state: state.limit,
        PeakState.move,
    )

    def __init__(self, step: Step | None = None) -> None:
        super().__init__()
        state = self.state = PeakState(step)
        self._dial = Dial(state, "limit_text", "Peak limit", _LIMIT_HINT, format_size)
        self._stop = button(state, "Stop", "Keep the plans found so far", state.stop, "small")
        self._resume = button(state, "Search on", "Finish the curve", state.search, "small")
        self._status, self._figures, self._notes, self._snippet = (widgets.HTML() for _ in range(4))
        self._verdict = widgets.HTML()
        self._timeline, self._curve, self._alive, self._device = (Chart() for _ in range(4))
        self._shown: tuple[object, ...] = ()
        fields = box(
            "fields",
            choice(state, "source", "Training step", "A real model's step"),
            choice(state, "optimizer_tensors", "Optimizer", "Its state and its update take memory"),
            text(state, "device", "Device size", "A size such as 80 GB, or a card such as H100"),
        )
        hint = "Set the limit to what the parameters, the optimizer and the reserve leave free"
        fit = button(state, "Fit the device", hint, state.fit_device, "small")
        upload = Upload(state, state.upload, "A file from knaplab capture --step", "Upload a step")
        actions = box("row", fit, upload, self._stop, self._resume, self._status)
        self.show(
            state,
            self._draw,
            box("card", fields, self._dial, actions),
            results(
                state,
                box("stack", self._verdict, self._figures),
                box("columns", self._timeline, self._curve),
                self._notes,
                box("columns", self._alive, box("stack", self._device, self._snippet)),
            ),
        )

    def _draw(self) -> None:
        state, curve_search = self.state, self.state.curve_search
        # The slider's ends stay put while the search goes on.
        low = min(plan.peak for plan in curve_search.searcher.starts) * 2 // 3
        self._dial.point_at(state.limit, low, 1.01 * curve_search.searcher.fastest.peak + 1)
        set_visible(self._stop, state.running)
        set_visible(self._resume, not state.running and curve_search.progress < 1)
        if state.running:
            activity = "Stopping" if state.is_stopping else "Searching for plans"
            self._status.value = markup.progress(activity, curve_search.progress)
        else:
            stopped = f"Stopped with {curve_search.progress:.0%} of the curve searched."
            self._status.value = markup.paragraph(stopped if curve_search.progress < 1 else "")
        shown = curve_search, len(curve_search.found), state.link(), state.dial_error
        if shown != self._shown:
            self._shown = shown
            self._draw_plan(state.plan)

    def _draw_plan(self, plan: PeakPlan) -> None:
        state, curve_search, step, line = (
            self.state,
            self.state.curve_search,
            plan.step,
            plan.timeline(),
        )
        top = min(start.peak for start in curve_search.searcher.starts if not start.flops)
        self._timeline.figure = charts.timeline(step, line, state.limit, top)
        self._curve.figure = charts.tradeoff(
            curve_search.curve, curve_search.searcher, curve_search.checkpoint, plan
        )
        self._alive.figure = charts.alive(line)
        gpu = state.gpu(state.capacity)
        self._device.figure = charts.device(gpu, plan.peak)
        self._verdict.value = markup.paragraph(self._objection(plan, gpu), "warning")
        set_visible(self._verdict, bool(self._verdict.value))
        self._figures.value = markup.tiles(self._headlines(plan, gpu))
        self._notes.value = markup.paragraph(self._remarks(step, gpu))
        backend = step.about.get("backend", "inductor")
        call = f'kt.compile(model, peak="{state.limit} B", backend={json.dumps(backend)})'
        fits = plan.peak <= state.limit
        source = f"import knaplab.pytorch as kt\n\nstep = {call}"
        self._snippet.value = markup.code(source if fits and not state.dial_error else "")

    def _objection(self, plan: PeakPlan, gpu: Device) -> str:
        """Say why the plan misses the limit or does not fit the device, if it does."""
        typed, errors = self.state.limit_text.strip(), []
        if plan.peak > self.state.limit:
            so_far = " so far" * (self.state.curve_search.progress < 1)
            errors.append(
                f"No plan found fits in {typed if has_unit(typed) else f'{typed} B'}. This is the "
                f"lowest{so_far}, at {format_peak(plan.peak)}; the gradients alone take "
                f"{format_size(plan.step.gradient_bytes)}."
            )
        if gpu.update > gpu.room:
            errors.append(
                "It does not fit the device at any limit: the optimizer's update needs "
                f"{gpu.words(0)}."
            )
        elif plan.peak > gpu.room:
            errors.append(f"This plan does not fit the device: {gpu.words(plan.peak)}.")
        return " ".join(errors)

    def _headlines(self, plan: PeakPlan, gpu: Device) -> list[tuple[str, str, str]]:
        curve_search, is_over = self.state.curve_search, plan.peak > self.state.limit
        total = gpu.total(plan.peak)
        spare = gpu.memory - total
        if spare < 0:
            room = f"{format_size(-spare)} too much"
        else:
            room = "with a plan over the limit" if is_over else f"{format_size(spare)} to spare"
        saved = "over the limit" if is_over else f"{len(plan.saved):,} tensors saved"
        tiles = [
            ("Simulated peak", format_peak(plan.peak), saved),
            ("Recomputed", format_share(plan.recompute), "of the forward FLOPs"),
        ]
        if stock := curve_search.searcher.stock:
            tiles.append(self._rival("PyTorch's best budget", [*stock.values()]))
        if curve_search.checkpoint:
            tiles.append(self._rival("Block checkpoints", [curve_search.checkpoint]))
        return [*tiles, ("On the device", format_size(total), room)]

    def _rival(self, name: str, plans: list[PeakPlan]) -> tuple[str, str, str]:
        fitting = [plan for plan in plans if plan.peak <= self.state.limit]
        if not fitting:
            return name, "does not fit", f"needs {format_peak(min(p.peak for p in plans))}"
        best = min(fitting, key=lambda plan: (plan.flops, plan.peak))
        remark, ours = f"recomputed, at a peak of {format_peak(best.peak)}", self.state.plan
        if best.flops == ours.flops and best.rewritten > ours.rewritten:
            remark += f", but rewrites {format_size(best.rewritten - ours.rewritten)} more"
        return name, format_share(best.recompute), remark

    def _of_our_budgets(self) -> str:
        searcher = self.state.curve_search.searcher
        if not searcher.ours:
            return ""
        words = (
            "Ours at those budgets come from kt.compile(budget=), which pays for any masks out of "
            "the budget, and breaks ties by the peak."
        )
        gains = [
            (budget, ours, stock)
            for budget, ours in searcher.ours.items()
            if (stock := searcher.stock.get(budget))
            if budget and ours.flops <= stock.flops and ours.peak < stock.peak
        ]
        if gains:
            budget, ours, stock = min(gains, key=lambda each: each[1].peak / each[2].peak)
            words += (
                f" At a budget of {budget:g}, ours peaks at {format_peak(ours.peak)} where "
                f"PyTorch's plan takes {format_peak(stock.peak)}, and recomputes no more."
            )
        return words

    def _remarks(self, step: Step, gpu: Device) -> str:
        notes = ["The search is a heuristic: a better plan may exist."]
        entry = MODELS.get(self.state.source)
        precision = _PRECISIONS[entry.precision] if entry else "the step's own precision"
        notes.append(
            "The device's total is for one GPU: parameters, optimizer state, the larger of the "
            f"peak and the optimizer's update ({format_size(gpu.update)}), and a reserve for CUDA "
            f"and fragmentation ({format_size(gpu.reserve)}). It assumes weights, gradients and "
            f"optimizer state all in {precision}. Unlike “Will it fit?”, it leaves out the batch "
            "and gradient accumulation, which would add up to "
            f"{format_size(step.gradient_bytes)} to the peak."
        )
        notes.append(step.about.get("warning", ""))
        if step.stock:
            notes.append(
                "PyTorch's plans are shown with attention priced by its FLOPs, and with any "
                "dropout masks kept."
            )
        notes.append(self._of_our_budgets())
        if step.about.get("workspaces") == "not counted":
            notes.append("This step was traced without data, so kernels' workspaces are left out.")
        if inputs := step.about.get("inputs"):
            notes.append(f"Inputs: {inputs}.")
        return " ".join(filter(None, notes))
