"""The "Will it fit?" tab."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.display import markup
from knaplab.peak.fit import Answer
from knaplab.peak.tabs.fit import charts
from knaplab.peak.tabs.fit.state import FitState
from knaplab.problem import Problem
from knaplab.ui.race.panel import RacePanel
from knaplab.ui.shared.browser import Chart, Download, Upload
from knaplab.ui.shared.controls import (
    Menu,
    Panel,
    box,
    button,
    choice,
    results,
    set_visible,
    text,
    tick,
)
from knaplab.ui.shared.downloads import file_name
from knaplab.units import format_seconds, format_share, format_size

# Cards are sold by the gibibyte, and hold a little less. The same number of gigabytes is safe.
_CARDS = {
    "12 GB": "RTX 3060",
    "16 GB": "T4, RTX 4080",
    "24 GB": "RTX 4090, L4",
    "32 GB": "RTX 5090",
    "40 GB": "A100",
    "48 GB": "L40S, A6000",
    "80 GB": "A100, H100",
    "141 GB": "H200",
}


class FitPanel(Panel):
    """Dial a model, a batch and a device, and leave with a plan that fits."""

    ABOUT = (
        "Will this model train on your device, with what batch, and at what cost? The answer comes "
        "from a trace of the real model, and needs no GPU."
    )
    NOTEBOOK = "09_will_it_fit.ipynb"

    def __init__(self) -> None:
        super().__init__()
        state = self.state = FitState()
        self.race: Callable[[Problem], None] = self._race_below
        self._tokens = text(state, "tokens", "Tokens", "The length of each sequence")
        self._rank = text(state, "rank", "LoRA rank", "The rank of each adapter")
        self._card = Menu(
            state, "Card", "A common device", lambda size: state.turn(memory=size) if size else None
        )
        self._trace = button(
            state, "Trace", "Trace the model for these dials", state.trace, "primary"
        )
        self._stop = button(state, "Stop", "End the trace", state.stop, "small")
        self._largest = button(
            state,
            "Use the largest batch",
            "Set the largest batch that fits",
            state.use_largest_batch,
            "small",
        )
        self._to_race = button(
            state,
            "Race this knapsack",
            "Send it to the solvers",
            lambda: self.race(state.current().plan().problem),
            "small",
        )
        self._saves = [
            Download(
                state, "Plan JSON", "For kt.apply", lambda: self._file("plan.json", formats.dumps)
            ),
            Download(
                state,
                "Plain code",
                "apply(model), with only torch",
                lambda: self._file("checkpoints.py", lambda plan: plan.code().encode()),
            ),
        ]
        self._status, self._verdict, self._figures, self._snippet, self._assumed = (
            widgets.HTML() for _ in range(5)
        )
        self._device, self._timeline, self._curve, self._sizes = (Chart() for _ in range(4))
        self._drawn: Answer | None = None
        self._below = box("stack")
        self._answer = box(
            "stack",
            self._verdict,
            self._figures,
            self._device,
            box("columns", self._timeline, self._curve),
            box(
                "columns",
                self._sizes,
                box("stack", self._snippet, box("row", *self._saves, self._to_race), self._assumed),
            ),
        ).add_class("knap")
        self.show(state, self._draw, self._dials(), results(state, self._answer), self._below)

    def _dials(self) -> widgets.VBox:
        state = self.state
        hub = text(state, "hub_name", "Hugging Face name", "Another model, such as Qwen/Qwen3-4B")
        hub.continuous_update = True  # So that Fetch sees what was just typed.
        return box(
            "card",
            box(
                "fields",
                choice(state, "model", "Model", "A bundled model, or one of your own"),
                text(state, "batch", "Batch", "Sequences or images on each device, in one pass"),
                self._tokens,
                choice(state, "precision", "Precision", "Mixed keeps weights in float32"),
                choice(state, "optimizer", "Optimizer", "Its state, and its step's temporaries"),
                choice(state, "method", "Train", "Every weight, or LoRA's adapters"),
                self._rank,
            ),
            box(
                "fields",
                self._card,
                text(state, "memory", "Device memory", "One device's, such as 24 GB or 80 GiB"),
                text(state, "devices", "Devices", "More than one shards the model with FSDP2"),
                choice(state, "kernels", "Kernels", "The CPU's can be checked without a GPU"),
                hub,
            ),
            box(
                "row",
                tick(
                    state,
                    "accumulate",
                    "Gradients accumulate",
                    "Over several batches, before each update",
                ),
                self._largest,
                Upload(state, state.upload, "A Hugging Face configuration", "Upload a config.json"),
                button(
                    state,
                    "Fetch that name",
                    "Download only its configuration, and trace it",
                    state.fetch,
                    "small",
                ),
                self._trace,
                self._stop,
                self._status,
            ),
        )

    def _file(self, ending: str, write: Callable[[Any], bytes]) -> tuple[str, bytes]:
        answer = self.state.current()
        asked = answer.question
        shape = (
            f"{asked.batch}x{asked.tokens}" if answer.model.most_tokens else f"{asked.batch} images"
        )
        return file_name(
            f"{answer.model.title} {shape} {format_size(asked.memory)}", ending
        ), write(answer.plan())

    def _race_below(self, problem: Problem) -> None:
        """Outside the dashboard there is no Race tab, so one opens here."""
        self._below.children = self._below.children or [RacePanel()]
        self._below.children[0].state.receive(problem)

    def _draw(self) -> None:
        state, model = self.state, self.state.models[self.state.model]
        answer = None if state.fault else state.answer
        cards = [("typed", ""), *((f"{size}: {names}", size) for size, names in _CARDS.items())]
        self._card.offer(cards, state.memory if state.memory in _CARDS else "")
        self._tokens.disabled, self._rank.disabled = not model.most_tokens, state.method != "lora"
        needs_trace = answer is None and not state.fault
        set_visible(self._trace, needs_trace and not state.running)
        set_visible(self._stop, state.running)
        set_visible(self._answer, answer is not None)
        self._status.value = markup.paragraph(
            "These dials need a new trace of the model." if needs_trace else ""
        )
        if state.running:
            self._status.value = markup.progress(
                "Stopping" if state.is_stopping else "Tracing", state.traced or None
            )
        for control in (*self._saves, self._to_race):
            control.disabled = answer is None or not answer.fits
        self._largest.disabled = answer is None
        self._snippet.value = markup.code(answer.snippet() if answer and answer.fits else "")
        if answer is not None:
            self._draw_answer(answer)

    def _draw_answer(self, answer: Answer) -> None:
        survey = self.state.survey
        self._verdict.value = markup.paragraph(
            survey.sentence or answer.sentence(with_change=False), "verdict"
        )
        largest = "…" if survey.largest_batch is None else f"{survey.largest_batch:,}"
        self._figures.value = markup.tiles(
            [
                (
                    "With this plan" if answer.fits else "At the least",
                    format_size(answer.bytes),
                    "of tensors, estimated",
                ),
                (
                    "With no checkpoints",
                    format_size(answer.bytes_without_checkpoints),
                    "of tensors, estimated",
                ),
                ("Added time", format_seconds(answer.seconds), "a step, estimated"),
                ("Recomputed", format_share(answer.recompute), "of the forward FLOPs"),
                ("Largest batch", largest, "that fits with a plan"),
            ]
        )
        self._curve.figure, self._sizes.figure = (
            charts.tradeoff(answer, survey),
            charts.sizes(answer, survey),
        )
        if answer is not self._drawn:
            self._drawn = answer
            self._device.figure, self._timeline.figure = (
                charts.device(answer),
                charts.timeline(answer),
            )
            self._assumed.value = markup.bullets("This estimate assumes", answer.assumptions())
