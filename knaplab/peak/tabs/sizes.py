"""Sizes as the planner's tabs read and write them."""

import re

from knaplab.errors import InvalidProblem
from knaplab.peak.cards import Card, card_of
from knaplab.ui.shared import fields
from knaplab.units import format_size

_LEAST_WITH_NO_UNIT = 1000  # Whoever types 80 means gigabytes or megabytes, not bytes.


def read_limit(text: str) -> int:
    limit = int(fields.size(text, "Peak limit"))
    if limit < _LEAST_WITH_NO_UNIT and not has_unit(text):
        raise InvalidProblem(f"Peak limit is {text!r:.40}: give a unit, such as '6 GB'.")
    return limit


def read_card(text: str, label: str) -> Card:
    """A card's name or a size, which may group its thousands as in every other field."""
    is_grouped = re.match(r"\s*\d{1,3}[, ]\d", text)
    return card_of(fields.size(text, label) if is_grouped else text, label)


def has_unit(text: str) -> bool:
    return text.strip()[-1:].isalpha()


def format_peak(peak: int) -> str:
    """Three digits, rounded up: typed as a limit, the text admits the plan that it describes."""
    return format_size(round_up(peak, digits=3))


def round_up(size: int, *, digits: int) -> int:
    power: int = 10 ** max(len(str(size)) - digits, 0)
    return -(-size // power) * power
