"""The dials of a training set-up, the answer, and the slower figures that follow it."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from traitlets import Bool, Unicode

from knaplab.errors import InvalidProblem
from knaplab.peak import fit
from knaplab.peak.checkpoints.choices import Choice
from knaplab.peak.checkpoints.optimizers import OPTIMIZERS
from knaplab.peak.fit import Answer, Model, Question, models, question
from knaplab.ui.shared import fields
from knaplab.ui.shared.state import State

FREELY, WITH_A_PLAN, NOT_AT_ALL = "fits freely", "fits with a plan", "does not fit"
_REST_SECONDS, _CURVE_POINTS = 0.3, 12


class Cost(NamedTuple):
    """Some choices' bytes of tensors, the time that they add, and their share of the FLOPs."""

    bytes: int
    seconds: float
    recompute: float


@dataclass
class Survey:
    """What takes longer than a dial may."""

    largest_batch: int | None = None
    sentence: str = ""
    curve: list[Cost] = field(default_factory=list)
    rivals: dict[str, Cost] = field(default_factory=dict)
    verdicts: dict[tuple[int, int], str] = field(default_factory=dict)
    is_complete: bool = False


class FitState(State):
    """``answer`` is None while the model needs a trace for these dials."""

    DIALS = (
        "model",
        "batch",
        "tokens",
        "precision",
        "optimizer",
        "method",
        "rank",
        "accumulate",
        "memory",
        "devices",
        "kernels",
    )
    SUBJECT = "model"

    model = Unicode("llama3.2-3b")
    batch = Unicode("2")
    tokens = Unicode("4,096")
    precision = Unicode("bf16")
    optimizer = Unicode("adamw")
    method = Unicode("full")
    rank = Unicode("16")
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
        self.survey, self.traced = Survey(), 0.0
        self.surveying: asyncio.Task[None] | None = None
        self.turn()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        labels: dict[str, dict[str, str]] = {
            "model": {key: model.title[:60] for key, model in self.models.items()},
            "precision": question.PRECISIONS,
            "optimizer": {name: optimizer.label for name, optimizer in OPTIMIZERS.items()},
            "method": {"full": "Every weight", "lora": "LoRA"},
            "kernels": {"cuda": "A GPU's", "cpu": "The CPU's"},
        }
        return [(label, value) for value, label in labels.get(dial, {}).items()]

    def read(self) -> None:
        model, self.answer = self.models[self.model], None
        self.question = self._question(model)
        if model.knows(self.question):
            self.answer, self.survey = Answer(model, self.question), Survey()
            self._follow(self.answer)

    def _question(self, model: Model) -> Question:
        has_tokens, most = (
            bool(model.most_tokens or not model.architecture),
            model.most_tokens or 2**20,
        )
        if (memory := fields.size(self.memory, "Device memory")) < 1000:
            raise InvalidProblem(
                f"Device memory is {self.memory!r:.40}: give a size such as 24 GB."
            )
        label = f"Tokens, for {model.title[:60]},"
        return Question(
            int(memory),
            fields.count(self.batch, "Batch", 1, question.MOST_BATCH),
            fields.count(self.tokens, label, question.FEWEST_TOKENS, most)
            if has_tokens
            else Question.tokens,
            precision=self.precision,
            optimizer=self.optimizer,
            lora=fields.count(self.rank, "LoRA rank", 1, question.MOST_RANK)
            if self.method == "lora"
            else 0,
            accumulate=self.accumulate,
            devices=fields.count(self.devices, "Devices", 1, question.MOST_DEVICES),
            kernels=self.kernels,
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

    def upload(self, name: str, data: bytes) -> None:
        self._trace(f"upload {len(self.models)}", models.configured(name, data))

    def fetch(self) -> None:
        self._trace(self.hub_name.strip(), models.named(self.hub_name.strip()))

    def trace(self) -> None:
        self._trace(self.model, self.models[self.model])

    def _trace(self, key: str, model: Model) -> None:
        """In a worker. If it fails or is stopped, everything stays as it was."""
        if self.running:
            raise InvalidProblem(
                f"{model.title} was not traced: stop the other trace, or let it finish."
            )
        asked, found, self.traced = self._question(model), list[Model](), 0.0

        def work() -> None:
            try:
                progress = partial(setattr, self, "traced")
                found.append(fit.traced_model(model, asked, progress=progress, cancel=self.cancel))
            except models.Stopped:
                return

        def use() -> None:
            if found:
                self.models[key] = found[0]
                self.turn(model=key)

        self.start(work, after=use)

    def _follow(self, answer: Answer) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            list(_surveyed(answer, self.survey))
        else:
            if self.surveying is None or self.surveying.done():
                self.surveying = loop.create_task(self._survey_at_rest())

    async def _survey_at_rest(self) -> None:
        """A piece at a time, on the event loop, so that a dial is never kept waiting for long."""
        with self.reporting():
            while self.answer is not None and not self.survey.is_complete:
                answer, survey = self.answer, self.survey
                await asyncio.sleep(_REST_SECONDS)
                pieces = _surveyed(answer, survey)
                while (
                    answer is self.answer and (is_worth_drawing := next(pieces, None)) is not None
                ):
                    if is_worth_drawing:
                        self.changed()
                    await asyncio.sleep(0.001)


def _surveyed(answer: Answer, survey: Survey) -> Iterator[bool]:
    """Fill in a survey, and yield between pieces whether one of its parts is complete."""
    planning, device, asked, model = answer.planning, answer.device, answer.question, answer.model
    survey.largest_batch, survey.sentence = answer.largest_batch, answer.sentence()
    yield True

    def cost(choices: list[Choice]) -> Cost:
        size = device.tensor_bytes(planning.usage(choices).peak)
        return Cost(size, planning.seconds(choices), planning.recompute(choices))

    curve: list[Cost] = []
    for limit in np.linspace(
        planning.lowest_peak, planning.peak_without_checkpoints, _CURVE_POINTS
    ):
        found = planning.choices_within(int(limit), quickly=True)
        # The quick search can miss a plan that it found with less memory.
        if found and (not curve or planning.seconds(found) < curve[-1].seconds):
            curve.append(cost(found))
        yield False
    usual = {"every block": planning.every_block, "every second block": planning.every_second_block}
    for name, choices in usual.items():
        survey.rivals[name] = cost(choices)
    survey.curve = curve
    yield True
    lengths = [asked.tokens]
    if model.most_tokens and not model.only_tokens:
        lengths = _around(asked.tokens, question.FEWEST_TOKENS, model.most_tokens)
    verdicts = {}
    for tokens in lengths:
        for batch in _around(asked.batch, 1, question.MOST_BATCH):
            there = answer.but(batch=batch, tokens=tokens)
            verdicts[batch, tokens] = (
                FREELY if there.fits_freely else WITH_A_PLAN if there.fits else NOT_AT_ALL
            )
            yield False
    survey.verdicts, survey.is_complete = verdicts, True
    yield True


def _around(value: int, low: int, high: int) -> list[int]:
    """A value, and the six powers of two within a range that are nearest to it."""
    powers = [2**power for power in range(21) if low <= 2**power <= high and 2**power != value]
    return sorted([value, *sorted(powers, key=lambda power: max(power / value, value / power))[:6]])
