"""The "Will it fit?" tab: a model, a batch and a device, and a plan that fits."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.experiments.display import markup
from knaplab.peak.catalogue import CARDS
from knaplab.peak.fit import Answer
from knaplab.peak.fit.question import FEWEST_TOKENS
from knaplab.ui.fit import charts
from knaplab.ui.fit.state import FitDetails, FitState
from knaplab.ui.race import RacePanel
from knaplab.ui.shared.browser import Chart, Download, Upload
from knaplab.ui.shared.controls import (
    Menu,
    box,
    button,
    choice,
    file_name,
    results,
    set_visible,
    text,
    tick,
)
from knaplab.ui.shared.panel import Panel, PanelValue
from knaplab.units import format_seconds, format_share, format_size

_CARDS = [(f"{card.name}, {format_size(card.memory)}", card.name) for card in CARDS.values()]
_MOST_SUGGESTIONS = 3


class FitPanel(Panel):
    """Dial a model, a batch and a device, and leave with a plan that fits."""

    ABOUT = (
        "Will this model train on your device, with what batch, and at what cost? The answer comes "
        "from a trace of the real model, and needs no GPU."
    )
    NOTEBOOK = "08_will_it_fit.ipynb"

    answer = PanelValue("The answer that is shown.", FitState.current)

    def __init__(self) -> None:
        super().__init__()
        state = self.state = FitState()
        hint = "Of each sequence. For the longest that fit, type max."
        self._tokens = text(state, "tokens", "Tokens", hint)
        self._images = text(state, "images", "Images", "In each sequence. Tokens includes theirs.")
        self._image_size = text(state, "image_size", "Image size", "Each image's side, in pixels")
        self._lora = [
            text(state, "rank", "LoRA rank", "The rank of each adapter"),
            text(state, "targets", "LoRA targets", "Such as q_proj,v_proj, or all-linear"),
            text(state, "dropout", "LoRA dropout", "Such as 0.1"),
        ]
        self._card = Menu(state, "Card", "A common GPU", state.choose_card)
        hint = "Trace the model for these dials"
        self._trace = button(state, "Trace", hint, state.trace, "primary")
        self._stop = button(state, "Stop", "End the trace", state.stop, "small")
        hint = "Of those that fit"
        self._largest = button(
            state, "Use the largest batch", hint, state.use_largest_batch, "small"
        )
        self._longest = button(
            state, "Use the most tokens", hint, state.use_longest_tokens, "small"
        )
        self._suggestions = [
            button(state, "Suggestion", "Turn the dials to this", partial(self._take_suggestion, n))
            for n in range(_MOST_SUGGESTIONS)
        ]
        hint = "Send it to the solvers"
        self._to_race = button(state, "Race this knapsack", hint, self._send_to_race, "small")
        plan_file = partial(self._file, "plan.json", formats.dumps)
        code_file = partial(self._file, "checkpoints.py", lambda plan: plan.code().encode())
        self._saves = [
            Download(state, "Plan JSON", "For kt.apply", plan_file),
            Download(state, "Plain code", "apply(model), with only torch", code_file),
        ]
        self._status, self._verdict, self._figures, self._snippet, self._assumed = (
            widgets.HTML() for _ in range(5)
        )
        self._device, self._timeline, self._curve, self._sizes = (Chart() for _ in range(4))
        self._drawn: Answer | None = None
        self._below = box("stack")
        self._ways = box("row", widgets.HTML("<b>It would fit with</b>"), *self._suggestions)
        self._answer = box(
            "stack",
            self._ways,
            self._figures,
            self._timeline,
            self._device,
            box("columns", self._curve, self._sizes),
            self._snippet,
            box("row", *self._saves, self._to_race),
            self._assumed,
        ).add_class("knap")
        headline = box("stack", self._verdict, box("row", self._status, self._trace, self._stop))
        headline.add_class("knap-headline")
        bench = box("bench", self._dials(), headline, results(state, self._answer))
        self.show(state, self._draw, bench.add_class("knap-fitting"), self._below)

    def _dials(self) -> widgets.VBox:
        """The card of dials, with the common ones first."""
        state = self.state
        hub = text(state, "hub_name", "Hugging Face name", "Another model, such as Qwen/Qwen3-4B")
        hub.continuous_update = True  # So that Fetch sees what was just typed.
        fetch = button(state, "Fetch that name", "Only its configuration", state.fetch, "small")
        hub.on_msg(lambda _, sent, __: fetch.click() if sent.get("event") == "submit" else None)
        upload = Upload(state, state.upload, "A Hugging Face configuration", "Upload a config.json")
        return box(
            "card",
            choice(state, "model", "Model", "A bundled model, or one of your own"),
            box(
                "fields",
                self._card,
                text(state, "memory", "Device memory", "One device's, such as 24 GB, or a card"),
                text(state, "batch", "Batch", "Sequences or images on each device, in one pass"),
                self._tokens,
                choice(state, "method", "Train", "Every weight, or LoRA's adapters"),
                choice(state, "precision", "Precision", "Mixed keeps weights in float32"),
                choice(state, "optimizer", "Optimizer", "Its state, and its step's temporaries"),
                *self._lora,
                text(state, "devices", "Devices", "More than one shards the model with FSDP2"),
                choice(state, "kernels", "Kernels", "The CPU's can be checked without a GPU"),
                self._images,
                self._image_size,
            ),
            box(
                "row",
                tick(state, "padded", "Padded batches", "They have an attention mask"),
                tick(state, "chunks", "Chunks and tiles", "The loss and MLPs may run in pieces"),
                tick(state, "accumulate", "Gradients accumulate", "Over several batches"),
            ).add_class("knap-ticks"),
            box("row", self._largest, self._longest),
            hub,
            box("row", fetch, upload),
        )

    def _take_suggestion(self, number: int) -> None:
        for suggestion in self.state.details.suggestions[number : number + 1]:
            self.state.take_suggestion(suggestion)

    def _file(self, ending: str, write: Callable[[Any], bytes]) -> tuple[str, bytes]:
        answer = self.state.current()
        asked = answer.question
        shape = f"x{asked.tokens}" if answer.model.most_tokens else " images"
        subject = f"{answer.model.title} {asked.batch}{shape} {format_size(asked.memory)}"
        return file_name(subject, ending), write(answer.plan())

    def _send_to_race(self) -> None:
        problem = self.state.current().plan().problem
        if self.state.uploads.send_to_race:
            self.state.uploads.send_to_race(problem)
        else:  # Outside the dashboard there is no Race tab, so one opens below.
            self._below.children = self._below.children or [RacePanel()]
            self._below.children[0].state.adopt(problem)

    def _draw(self) -> None:
        state, model = self.state, self.state.models[self.state.model]
        answer = None if state.dial_error else state.answer
        typed = state.memory if state.memory in CARDS else ""
        card = typed if state.dial_error else state.question.card
        self._card.offer([("Any, by its size", ""), *_CARDS], card)
        self._tokens.disabled = bool(model.architecture) and not model.most_tokens
        for field in self._lora:
            field.disabled = state.method == "full"
        set_visible(self._images, model.has_images)
        self._images.placeholder = str(model.usual_images)
        set_visible(self._image_size, model.token_side > 0)
        set_visible(self._trace, state.can_trace)
        self._trace.description = "Trace" if model.config else "Fetch"
        set_visible(self._stop, state.running)
        set_visible(self._answer, answer is not None)
        self._status.value = self._progress()
        for control in (*self._saves, self._to_race):
            control.disabled = answer is None or not answer.fits
        self._largest.disabled = answer is None
        self._longest.disabled = answer is None or bool(model.only_tokens) or not model.most_tokens
        self._snippet.value = markup.code(answer.snippet() if answer and answer.fits else "")
        if answer is None:
            self._verdict.value = ""
        else:
            self._draw_answer(answer)

    def _progress(self) -> str:
        state, model = self.state, self.state.models[self.state.model]
        if state.running:
            doing = "Stopping" if state.is_stopping else f"Tracing {state.tracing[:80]}"
            return markup.progress(doing, state.traced or None)
        if state.answer or state.dial_error:
            return ""
        if not state.can_trace:
            return markup.paragraph("Upload another file, or choose a model.")
        if model.config:
            return markup.paragraph("These dials need a new trace of the model.")
        return markup.paragraph(f"{model.title} has not been fetched from Hugging Face yet.")

    def _draw_answer(self, answer: Answer) -> None:
        details = self.state.details
        sentence = details.sentence or answer.sentence(with_change=False)
        self._verdict.value = markup.paragraph(sentence, "verdict")
        set_visible(self._ways, not answer.fits)
        for control, suggestion in zip_longest(self._suggestions, details.suggestions):
            control.description = suggestion.words if suggestion else ""
            set_visible(control, suggestion is not None)
        self._figures.value = markup.tiles(_tiles(answer, details))
        self._curve.figure = charts.tradeoff(answer, details)
        self._sizes.figure = charts.sizes(answer, details)
        if answer is not self._drawn:
            self._drawn = answer
            self._device.figure = charts.device(answer)
            self._timeline.figure = charts.timeline(answer)
            self._assumed.value = markup.bullets("This estimate assumes", answer.assumptions())


def _of_the_length(answer: Answer, details: FitDetails) -> str:
    """What a reader should know beside the most tokens."""
    longest, window = details.limits.get("longest_tokens"), answer.model.window
    if isinstance(longest, int) and (details.in_float16 or 0) > longest:
        return f"or {details.in_float16:,} in float16, which this card has kernels for"
    if (
        isinstance(longest, int)
        and FEWEST_TOKENS < window <= longest
        and not answer.fits_with(tokens=window - 1)
    ):
        return f"but some lengths below the window of {window:,} do not fit"
    return "that fit with a plan" + "; attention keeps its scores here" * answer.is_unfused


def _tiles(answer: Answer, details: FitDetails) -> list[tuple[str, str, str]]:
    def limit(name: str) -> str:
        value = details.limits.get(name, "…")
        return f"{value:,}" if isinstance(value, int) else value or "none"

    tensors, whole = "of tensors, estimated", answer.but(chunks=False)
    every = format_size(answer.bytes_with_all_checkpoints)
    has_chunks = whole.bytes_with_all_checkpoints != answer.bytes_with_all_checkpoints
    at_length = f", at {answer.question.tokens:,} tokens" * bool(answer.model.most_tokens)
    tiles = [
        ("With this plan" if answer.fits else "At the least", format_size(answer.bytes), tensors),
        (
            "With every block",
            format_size(whole.bytes_with_all_checkpoints),
            f"{every} with chunks" if has_chunks else tensors,
        ),
        ("With no checkpoints", format_size(answer.bytes_without_checkpoints), tensors),
        ("Added time", format_seconds(answer.seconds), "a step, estimated"),
        (
            "Recomputed",
            format_share(answer.recompute),
            "of the forward FLOPs" + ": tiles run up to 3 times" * (answer.recompute > 1),
        ),
        ("Largest batch", limit("largest_batch"), f"that fits with a plan{at_length}"),
    ]
    if answer.model.most_tokens and not answer.model.only_tokens:
        tiles.append(("Most tokens", limit("longest_tokens"), _of_the_length(answer, details)))
    if answer.question.kernels == "cuda":
        tiles.append(("Smallest card", limit("smallest_card"), "that fits with a plan"))
    return tiles
