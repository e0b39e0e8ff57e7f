"""The dials of a training set-up, the models to choose from, and the answer.

The figures around an answer that take longer than a dial may.
"""

import asyncio
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from traitlets import Bool, Unicode

from knaplab.errors import InvalidProblem
from knaplab.peak import fit
from knaplab.peak.checkpoints.choices import Choice, Splits
from knaplab.peak.checkpoints.device import OPTIMIZERS
from knaplab.peak.checkpoints.splitting import WHOLE
from knaplab.peak.fit import Answer, Model, Question, loading, models, question
from knaplab.peak.fit.question import MOST_BATCH
from knaplab.peak.fit.suggestions import Route
from knaplab.solvers.support.child import Stopped
from knaplab.ui.shared import fields
from knaplab.ui.shared.fields import read_card
from knaplab.ui.shared.panel_state import OWN, PanelState

FREELY, WITH_A_PLAN, NOT_AT_ALL = "fits freely", "fits with a plan", "does not fit"
_CURVE_POINTS = 12


class Cost(NamedTuple):
    """Some choices' bytes of tensors, the time that they add, and their share of the FLOPs."""

    bytes: int
    seconds: float
    recompute: float


@dataclass
class FitSurvey:
    """``limits`` holds those of the answer's largest batch, length and smallest card so far."""

    sentence: str = ""
    routes: list[Route] = field(default_factory=list)
    limits: dict[str, int | str | None] = field(default_factory=dict)
    curve: list[Cost] = field(default_factory=list)
    rivals: dict[str, Cost] = field(default_factory=dict)
    verdicts: dict[tuple[int, int], str] = field(default_factory=dict)
    is_complete: bool = False


def surveyed(answer: Answer, survey: FitSurvey) -> Iterator[bool]:
    """Fill in a survey, and yield between pieces whether one of its parts is complete."""
    survey.routes, survey.sentence = answer.routes, answer.sentence()
    yield True
    for name in ("smallest_card", "largest_batch", "longest_tokens"):
        survey.limits = survey.limits | {name: getattr(answer, name)}
        yield True
    yield from _curve(answer, survey)
    yield from _verdicts(answer, survey)


def _curve(answer: Answer, survey: FitSurvey) -> Iterator[bool]:
    """Without chunks and tiles, and with those of the answer's own plan."""

    def cost(splits: Splits, choices: list[Choice]) -> Cost:
        planner = answer.split_planner.planner(splits)
        own = planner.recompute(choices), planner.seconds(choices)
        recompute, seconds = answer.split_planner.cost(splits, *own)
        return Cost(answer.bare.tensor_bytes(planner.usage(choices).peak), seconds, recompute)

    costs, curve = [], list[Cost]()
    for splits in dict.fromkeys((WHOLE, answer.splits)):
        planner = answer.split_planner.planner(splits)
        limits = np.linspace(planner.lowest_peak, planner.peak_without_checkpoints, _CURVE_POINTS)
        for limit in limits:
            if found := planner.choices_within(int(limit), quickly=True):
                costs.append(cost(splits, found))
            yield False
    for each in sorted(costs):
        if not curve or each.seconds < curve[-1].seconds:
            curve.append(each)
    whole = answer.split_planner.whole
    usual = {"every block": whole.every_block, "every second block": whole.every_second_block}
    survey.rivals = {name: cost(WHOLE, choices) for name, choices in usual.items()}
    survey.curve = curve
    yield True


def _verdicts(answer: Answer, survey: FitSurvey) -> Iterator[bool]:
    asked, model, verdicts = answer.question, answer.model, dict[tuple[int, int], str]()
    lengths, too_large = [asked.tokens], MOST_BATCH + 1
    if model.most_tokens and not model.only_tokens:
        lengths = _around(asked.tokens, model.fewest_tokens(asked), model.most_tokens)
    for tokens in lengths:
        for batch in _around(asked.batch, 1, MOST_BATCH):
            if batch < too_large and answer.fits_with(batch=batch, tokens=tokens):
                is_free = answer.but(batch=batch, tokens=tokens).fits_freely
                verdicts[batch, tokens] = FREELY if is_free else WITH_A_PLAN
            else:  # Nor does any larger batch, at this length or a longer one.
                verdicts[batch, tokens], too_large = NOT_AT_ALL, min(batch, too_large)
            yield False
    survey.verdicts, survey.is_complete = verdicts, True
    yield True


def _around(value: int, low: int, high: int) -> list[int]:
    """A value, and the six powers of two within a range that are nearest to it."""
    powers = [2**power for power in range(21) if low <= 2**power <= high and 2**power != value]
    return sorted([value, *sorted(powers, key=lambda power: max(power / value, value / power))[:6]])


_REST_SECONDS = 0.3
_UPLOAD = "upload "  # No name on the Hub has a space.


class FitState(PanelState):
    """``answer`` is None while the chosen model is not fetched, or needs a trace for these dials.

    A new model is chosen at once, so no other model's answer can be taken for its own.
    """

    DIALS = (
        "model",
        "batch",
        "tokens",
        "images",
        "padded",
        "precision",
        "optimizer",
        "method",
        "rank",
        "targets",
        "dropout",
        "chunks",
        "accumulate",
        "memory",
        "devices",
        "kernels",
    )
    SUBJECT = "model"

    model = Unicode("llama3.2-3b")
    batch = Unicode("2")
    tokens = Unicode("4,096")
    images = Unicode("1")
    padded = Bool(False)
    precision = Unicode("bf16")
    optimizer = Unicode("adamw")
    method = Unicode("full")
    rank = Unicode("16")
    targets = Unicode(question.ALL_LINEAR)
    dropout = Unicode("0")
    chunks = Bool(True)
    accumulate = Bool(True)
    memory = Unicode("48 GB")
    devices = Unicode("1")
    kernels = Unicode("cuda")
    hub_name = Unicode()

    question: Question

    def __init__(self) -> None:
        super().__init__()
        self.models = {name: fit.bundled_model(name) for name in fit.model_names()}
        self.answer: Answer | None = None
        self.survey, self.traced, self.tracing = FitSurvey(), 0.0, ""
        self.surveying: asyncio.Task[None] | None = None
        self.turn()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        listed = {
            key: each for key, each in self.models.items() if each.config or key == self.model
        }
        labels: dict[str, dict[str, str]] = {
            "model": {key: model.title[:80] for key, model in listed.items()},
            "precision": {name: each.label for name, each in question.PRECISIONS.items()},
            "optimizer": {name: optimizer.label for name, optimizer in OPTIMIZERS.items()},
            "method": {"full": "Every weight", "lora": "LoRA", "qlora": "QLoRA (4-bit)"},
            "kernels": {"cuda": "A GPU's", "cpu": "The CPU's"},
        }
        return [(label, value) for value, label in labels.get(dial, {}).items()]

    def restore(self, link: Mapping[str, str]) -> list[str]:
        """A link's Hugging Face name is made ready to fetch. Opening a link downloads nothing."""
        name = link.get("model", self.model)
        if name.startswith(_UPLOAD) and not (name in self.models and self.models[name].config):
            link = {**link, "model": OWN}
        elif name != OWN and not (name in self.models and self.models[name].config):
            with suppress(InvalidProblem):
                self.models[name], self.hub_name = loading.named(name), name
                self.set_quietly(model=name)
                self.turn()
        return super().restore(link)

    def read(self) -> None:
        model, self.answer = self.models[self.model], None
        self.question = self._question(model)
        if model.architecture:
            model.check(self.question)
        if model.knows(self.question):
            self.answer, self.survey = Answer(model, self.question), FitSurvey()
            self._follow(self.answer)

    def _question(self, model: Model) -> Question:
        card, most = (
            read_card(self.memory, "Device memory"),
            model.most_tokens or question.MOST_TOKENS,
        )
        memory: Any = card.name or card.memory
        more: dict[str, Any] = {}
        if model.most_tokens or not model.architecture:
            label = f"Tokens, for {model.title[:60]},"
            more["tokens"] = fields.count(self.tokens, label, question.FEWEST_TOKENS, most)
        if model.has_images:
            more["images"] = fields.count(self.images, "Images", 0, question.MOST_IMAGES)
        if self.method != "full":
            more["lora"] = fields.count(self.rank, "LoRA rank", 1, question.MOST_RANK)
            more["lora_targets"] = self.targets
            more["lora_dropout"] = fields.share(self.dropout, "LoRA dropout")
        return Question(
            memory,
            fields.count(self.batch, "Batch", 1, question.MOST_BATCH),
            precision=self.precision,
            optimizer=self.optimizer,
            accumulate=self.accumulate,
            devices=fields.count(self.devices, "Devices", 1, question.MOST_DEVICES),
            kernels=self.kernels,
            quantize=question.FOUR_BIT if self.method == "qlora" else None,
            padded=self.padded,
            chunks=self.chunks,
            **more,
        )

    def current(self) -> Answer:
        self.check_dials()
        if self.answer is None:
            raise InvalidProblem("There is no answer yet: press Trace.")
        return self.answer

    def use_largest_batch(self) -> None:
        if not (largest := self.current().largest_batch):
            raise InvalidProblem("Not even a batch of 1 fits.")
        self.batch = f"{largest:,}"

    def use_longest_tokens(self) -> None:
        if not (longest := self.current().longest_tokens):
            raise InvalidProblem("No other length fits.")
        self.tokens = f"{longest:,}"

    def take_route(self, route: Route) -> None:
        changed, dials = replace(self.current().question, **route.changes), dict[str, Any]()
        for name, value in route.changes.items():
            if name in ("lora", "quantize"):
                dials |= {
                    "method": "qlora" if changed.quantize else "lora",
                    "rank": str(changed.lora),
                }
                # The answer was found with these, whatever the disabled fields hold.
                dials |= {"targets": changed.lora_targets, "dropout": f"{changed.lora_dropout:g}"}
            elif name == "memory":
                dials[name] = changed.card or fields.size_text(changed.memory)
            else:
                dials[name] = f"{value:,}" if type(value) is int else value
        self.turn(**dials)

    def upload(self, name: str, data: bytes) -> None:
        self.check_idle(name)
        key = f"{_UPLOAD}{zlib.crc32(data):08x}"
        if not (key in self.models and self.models[key].config):
            number = 1 + sum(
                k.startswith(_UPLOAD) and bool(m.config) for k, m in self.models.items()
            )
            try:
                model = models.configured(name, data)
            except InvalidProblem:
                self._choose(key, Model(f"{name} (not read)", name))
                raise
            kind = model.config["model_type"][:30]
            self.models[key] = replace(model, title=f"Upload {number}: {kind}, {name[:40]}")
        self._choose(key, self.models[key])
        self.trace()

    def fetch(self) -> None:
        name = self.hub_name.strip()
        self.check_idle(name)
        model = loading.named(name)
        key = next((key for key, each in self.models.items() if each is model), name)
        self._choose(key, self.models.get(key, model))
        self.trace()

    def _choose(self, key: str, model: Model) -> None:
        self.models[key] = model
        self.turn(model=key)

    @property
    def can_trace(self) -> bool:
        is_unread = self.model.startswith(_UPLOAD) and not self.models[self.model].config
        return self.answer is None and not (self.fault or is_unread or self.running)

    def trace(self) -> None:
        """Fetch and trace the chosen model in workers. The menu stays as the user leaves it."""
        if not self.can_trace:
            return
        key, asked = self.model, self.question
        self.traced, self.tracing = 0.0, self.models[key].title

        def work() -> None:
            with suppress(Stopped):
                model = self.models[key] = loading.fetched(self.models[key], self.cancel)
                progress = partial(setattr, self, "traced")
                self.models[key] = fit.traced_model(
                    model, asked, progress=progress, cancel=self.cancel
                )

        self.start(work, after=lambda: self.turn() if key == self.model else None)

    def _follow(self, answer: Answer) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            list(surveyed(answer, self.survey))
        else:
            if self.surveying is None or self.surveying.done():
                self.surveying = loop.create_task(self._survey_at_rest())

    async def _survey_at_rest(self) -> None:
        """A piece at a time, in a thread, so that a dial is never kept waiting."""
        with self.reporting():
            while self.answer is not None and not self.survey.is_complete:
                answer, survey = self.answer, self.survey
                await asyncio.sleep(_REST_SECONDS)
                pieces = surveyed(answer, survey)
                while answer is self.answer and not survey.is_complete:
                    if await asyncio.to_thread(next, pieces):
                        self.changed()
