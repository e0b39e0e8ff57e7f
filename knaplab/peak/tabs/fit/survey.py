"""The figures around an answer that take longer than a dial may."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.choices import Choice
from knaplab.peak.checkpoints.splits import Splits
from knaplab.peak.checkpoints.splitting import WHOLE
from knaplab.peak.fit import Answer
from knaplab.peak.fit.question import MOST_BATCH
from knaplab.peak.fit.routes import Route

FREELY, WITH_A_PLAN, NOT_AT_ALL = "fits freely", "fits with a plan", "does not fit"
_CURVE_POINTS = 12


class Cost(NamedTuple):
    """Some choices' bytes of tensors, the time that they add, and their share of the FLOPs."""

    bytes: int
    seconds: float
    recompute: float


@dataclass
class Survey:
    """``limits`` holds those of the answer's largest batch, length and smallest card so far."""

    sentence: str = ""
    routes: list[Route] = field(default_factory=list)
    limits: dict[str, int | str | None] = field(default_factory=dict)
    curve: list[Cost] = field(default_factory=list)
    rivals: dict[str, Cost] = field(default_factory=dict)
    verdicts: dict[tuple[int, int], str] = field(default_factory=dict)
    is_complete: bool = False


def surveyed(answer: Answer, survey: Survey) -> Iterator[bool]:
    """Fill in a survey, and yield between pieces whether one of its parts is complete."""
    survey.routes, survey.sentence = answer.routes, answer.sentence()
    yield True
    for name in ("smallest_card", "largest_batch", "longest_tokens"):
        survey.limits = survey.limits | {name: getattr(answer, name)}
        yield True
    yield from _curve(answer, survey)
    yield from _verdicts(answer, survey)


def _curve(answer: Answer, survey: Survey) -> Iterator[bool]:
    """Without chunks and tiles, and with those of the answer's own plan."""

    def cost(splits: Splits, choices: list[Choice]) -> Cost:
        planning = answer.splitting.planning(splits)
        own = planning.recompute(choices), planning.seconds(choices)
        recompute, seconds = answer.splitting.cost(splits, *own)
        return Cost(answer.bare.tensor_bytes(planning.usage(choices).peak), seconds, recompute)

    costs, curve = [], list[Cost]()
    for splits in dict.fromkeys((WHOLE, answer.splits)):
        planning = answer.splitting.planning(splits)
        limits = np.linspace(planning.lowest_peak, planning.peak_without_checkpoints, _CURVE_POINTS)
        for limit in limits:
            if found := planning.choices_within(int(limit), quickly=True):
                costs.append(cost(splits, found))
            yield False
    for each in sorted(costs):
        if not curve or each.seconds < curve[-1].seconds:
            curve.append(each)
    whole = answer.splitting.whole
    usual = {"every block": whole.every_block, "every second block": whole.every_second_block}
    survey.rivals = {name: cost(WHOLE, choices) for name, choices in usual.items()}
    survey.curve = curve
    yield True


def _verdicts(answer: Answer, survey: Survey) -> Iterator[bool]:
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
