"""The dials of "Will it fit?", the models to choose from, and the answer."""

import math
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
from knaplab.peak.fit.suggestions import Suggestion
from knaplab.solvers.support.child import Stopped
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import OWN, PanelState

FREELY, WITH_A_PLAN, NOT_AT_ALL = "fits freely", "fits with a plan", "does not fit"
UNTRACED, MAX = "needs a trace", "max"
_CURVE_POINTS = 12
_UPLOAD = "upload "  # The prefix of an uploaded model's key. No name on the Hub has a space.


class Cost(NamedTuple):
    """A plan's bytes of tensors, the seconds that it adds, and its share of FLOPs recomputed."""

    bytes: int
    seconds: float
    recompute: float


@dataclass
class FitDetails:
    """The figures around an answer that are too slow to compute while a dial moves.

    ``limits`` has the largest batch, the longest sequence and the smallest card, once found.
    ``in_float16`` is that sequence in float16, on a card that has no bfloat16.
    """

    sentence: str = ""
    suggestions: list[Suggestion] = field(default_factory=list)
    limits: dict[str, int | str | None] = field(default_factory=dict)
    in_float16: int | None = None
    curve: list[Cost] = field(default_factory=list)
    rivals: dict[str, Cost] = field(default_factory=dict)
    verdicts: dict[tuple[int, int], str] = field(default_factory=dict)


def fill_details(answer: Answer, details: FitDetails) -> Iterator[bool]:
    """Fill in the details in short steps. Yield True when there is something new to draw."""
    details.suggestions, details.sentence = answer.routes, answer.sentence()
    yield True
    for name in ("smallest_card", "largest_batch", "longest_tokens"):
        details.limits = details.limits | {name: getattr(answer, name)}
        yield True
    if answer.is_unfused and answer.question.is_old_card:
        details.in_float16 = (
            answer.but(precision="fp16").longest_tokens
            if answer.model.knows(replace(answer.question, precision="fp16"))
            else None
        )
    yield from _curve(answer, details)
    yield from _verdicts(answer, details)


def _curve(answer: Answer, details: FitDetails) -> Iterator[bool]:
    """Find time against memory, both without chunks and tiles and with the plan's."""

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
    details.rivals = {name: cost(WHOLE, choices) for name, choices in usual.items()}
    details.curve = curve
    yield True


def _verdicts(answer: Answer, details: FitDetails) -> Iterator[bool]:
    asked, model, verdicts = answer.question, answer.model, dict[tuple[int, int], str]()
    lengths, too_large = [asked.tokens], dict[object, int]()
    if model.most_tokens and not model.only_tokens:
        lengths = _around(asked.tokens, model.fewest_tokens(asked), model.most_tokens)
    for tokens in lengths:
        variant = model.variant(at_length := replace(asked, tokens=tokens))
        for batch in _around(asked.batch, 1, question.MOST_BATCH):
            is_open = batch < too_large.get(variant, math.inf)
            if not model.knows(at_length):
                verdicts[batch, tokens] = UNTRACED
            elif (is_open or (batch, tokens) == (asked.batch, asked.tokens)) and answer.fits_with(
                batch=batch, tokens=tokens
            ):
                is_free = answer.but(batch=batch, tokens=tokens).fits_freely
                verdicts[batch, tokens] = FREELY if is_free else WITH_A_PLAN
            else:  # Nor does any larger batch, or longer sequence with the same kernels.
                verdicts[batch, tokens] = NOT_AT_ALL
                too_large[variant] = min(batch, too_large.get(variant, batch))
            yield False
    details.verdicts = verdicts
    yield True


def _around(value: int, low: int, high: int) -> list[int]:
    """A value, and the six powers of two within a range that are nearest to it."""
    powers = [2**power for power in range(21) if low <= 2**power <= high and 2**power != value]
    return sorted([value, *sorted(powers, key=lambda power: max(power / value, value / power))[:6]])


def _is_max(text: str) -> bool:
    return text.strip().lower() == MAX


class FitState(PanelState):
    """``answer`` is None until the chosen model is fetched, and traced for these dials.

    A new model is selected at once, so the previous model's answer is never shown for it.
    """

    SUBJECT = "model"

    model = Unicode("llama3.2-3b")
    batch = Unicode("2")
    tokens = Unicode("4,096")
    images = Unicode()  # Empty for the model's usual number.
    image_size = Unicode("448")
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
    hub_name = Unicode().tag(dial=False)

    question: Question

    def __init__(self) -> None:
        super().__init__()
        self.models = {name: fit.bundled_model(name) for name in fit.model_names()}
        self.answer: Answer | None = None
        self.details, self.traced, self.tracing = FitDetails(), 0.0, ""
        self._linked_upload, self._tokens_for = "", (self.tokens, 0)
        self.turn()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        listed = [key for key in self.models if self._has_config(key) or key == self.model]
        labels: dict[str, dict[str, str]] = {
            "model": {key: self.models[key].title[:80] for key in listed},
            "precision": {name: each.label for name, each in question.PRECISIONS.items()},
            "optimizer": {name: optimizer.label for name, optimizer in OPTIMIZERS.items()},
            "method": {"full": "Every weight", "lora": "LoRA", "qlora": "QLoRA (4-bit)"},
            "kernels": {"cuda": "A GPU's", "cpu": "The CPU's"},
        }
        return [(label, value) for value, label in labels.get(dial, {}).items()]

    def restore(self, link: Mapping[str, str]) -> list[str]:
        """Fill in a link's Hugging Face name, but do not fetch it: a link downloads nothing."""
        name = link.get("model", self.model)
        if name.startswith(_UPLOAD) and not self._has_config(name):
            link, self._linked_upload = {**link, "model": OWN}, name
        elif name != OWN and not self._has_config(name):
            with suppress(InvalidProblem):
                self.models[name], self.hub_name = loading.named(name), name
                self.turn(model=name)
        return super().restore(link)

    def read(self) -> None:
        model, self.answer = self.models[self.model], None
        self._follow_default_tokens(model)
        self.question = self._question(model)
        if model.architecture:
            model.check(self.question)
        if model.knows(self.question):
            self.answer, self.details = (
                self._at_the_most(Answer(model, self.question)),
                FitDetails(),
            )
            self.question = self.answer.question
            self.when_dials_rest(fill_details(self.answer, self.details))

    def _follow_default_tokens(self, model: Model) -> None:
        """Keep a length that the user has not changed within a newly chosen model's limit."""
        default, (written, most) = self.trait_defaults("tokens"), self._tokens_for
        if model.most_tokens != most and self.tokens == written:
            is_short = (
                0 < model.most_tokens < fields.count(str(default), "", 0, question.MOST_TOKENS)
            )
            written = f"{model.most_tokens:,}" if is_short else str(default)
            self.set_quietly(tokens=written)
        self._tokens_for = written, model.most_tokens

    def _at_the_most(self, answer: Answer) -> Answer:
        """Find the length or the batch that was typed as "max"."""
        if _is_max(self.tokens) and answer.longest_tokens:
            answer = answer.but(tokens=answer.longest_tokens)
        if _is_max(self.batch) and answer.largest_batch:
            answer = answer.but(batch=answer.largest_batch)
        return answer

    def _question(self, model: Model) -> Question:
        card = fields.read_card(self.memory, "Device memory")
        most = model.most_tokens or question.MOST_TOKENS
        memory: Any = card.name or card.memory
        more: dict[str, Any] = {"images": None}
        if model.most_tokens or not model.architecture:
            label = f"Tokens, for {model.title[:60]},"
            tokens = (
                str(model.only_tokens or min(most, 1024)) if _is_max(self.tokens) else self.tokens
            )
            more["tokens"] = fields.count(tokens, label, question.FEWEST_TOKENS, most)
        if model.token_side:
            more["image_size"] = fields.count(self.image_size, "Image size", *question.IMAGE_SIZES)
        if model.has_images and self.images.strip():
            more["images"] = fields.count(self.images, "Images", 0, question.MOST_IMAGES)
        if self.method != "full":
            more["lora"] = fields.count(self.rank, "LoRA rank", 1, question.MOST_RANK)
            more["lora_targets"] = self.targets
            more["lora_dropout"] = fields.share(self.dropout, "LoRA dropout")
        return Question(
            memory,
            fields.count(
                "1" if _is_max(self.batch) else self.batch, "Batch", 1, question.MOST_BATCH
            ),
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

    def choose_card(self, name: str) -> None:
        """With no name, the present card becomes a device of its size."""
        self.turn(
            memory=name or fields.size_text(fields.read_card(self.memory, "Device memory").memory)
        )

    def use_largest_batch(self) -> None:
        if not (largest := self.current().largest_batch):
            raise InvalidProblem("Not even a batch of 1 fits.")
        self.batch = f"{largest:,}"

    def use_longest_tokens(self) -> None:
        if not (longest := self.current().longest_tokens):
            raise InvalidProblem("No other length fits.")
        self.tokens = f"{longest:,}"

    def take_suggestion(self, suggestion: Suggestion) -> None:
        changed, dials = replace(self.current().question, **suggestion.changes), dict[str, Any]()
        for name, value in suggestion.changes.items():
            if name in ("lora", "quantize"):
                dials["method"] = "qlora" if changed.quantize else "lora"
                dials["rank"] = str(changed.lora)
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
        if not self._has_config(key):
            number = 1 + sum(self._has_config(k) for k in self.models if k.startswith(_UPLOAD))
            try:
                model = models.configured(name, data)
            except InvalidProblem:
                self._choose(key, Model(f"{name} (not read)", name))
                raise
            kind = model.config["model_type"][:30]
            self.models[key] = replace(model, title=f"Upload {number}: {kind}, {name[:40]}")
        is_another = bool(self.missing) and self._linked_upload not in ("", key)
        self._choose(key, self.models[key])
        self.trace()
        if is_another:
            self.error = (
                f"{name} is not the file that this link was made for. The answer is for {name}."
            )

    def fetch(self) -> None:
        name = self.hub_name.strip()
        self.check_idle(name)
        model = loading.named(name)
        key = next((key for key, each in self.models.items() if each is model), model.name)
        self._choose(key, self.models.get(key, model))
        self.trace()

    def _has_config(self, key: str) -> bool:
        return key in self.models and bool(self.models[key].config)

    def _choose(self, key: str, model: Model) -> None:
        self.models[key] = model
        self.turn(model=key)

    @property
    def can_trace(self) -> bool:
        is_unread = self.model.startswith(_UPLOAD) and not self._has_config(self.model)
        return self.answer is None and not (self.dial_error or is_unread or self.running)

    def trace(self) -> None:
        """Fetch and trace the chosen model in workers. The user may choose another meanwhile."""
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

        self.start(work, after=lambda _: self.turn() if key == self.model else None)
