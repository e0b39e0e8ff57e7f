"""GPUs by name: the bytes that PyTorch sees on each, from public logs, and their kernels."""

import re
from typing import NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.units import parse_size


class Card(NamedTuple):
    """A card before Ampere ``is_old``: it has no flash attention, and no native bfloat16."""

    name: str
    memory: int
    is_old: bool = False


# From the smallest to the largest.
CARDS = {
    card.name: card
    for card in (
        Card("T4", 15_640_000_000, is_old=True),
        Card("L4", 23_660_000_000),
        Card("A10G", 23_680_000_000),
        Card("RTX-4090", 25_300_000_000),
        Card("RTX-3090", 25_400_000_000),
        Card("RTX-5090", 33_700_000_000),
        Card("A100-40GB", 42_400_000_000),
        Card("L40S", 47_670_000_000),
        Card("RTX-A6000", 50_900_000_000),
        Card("A100-80GB", 85_000_000_000),
        Card("H100", 85_000_000_000),
        Card("H200", 150_000_000_000),
        Card("B200", 191_000_000_000),
    )
}
_LEAST_BYTES, _MOST_BYTES = 1000, 10**15


def card_of(given: float | str, label: str) -> Card:
    """A card by its name, in any spelling, or one with no name from a size such as "24 GB"."""
    if isinstance(given, str):
        by_key = {_key(name): card for name, card in CARDS.items()}
        if (key := _key(given)) in by_key:
            return by_key[key]
        if given.strip()[:1].isalpha():
            near = [card.name for each, card in by_key.items() if key and each.startswith(key)]
            raise InvalidProblem(
                f"{label} is {given!r:.40}: give a size such as '24 GB', or a card "
                f"({', '.join(near or CARDS)})."
            )
    memory = int(parse_size(given, label))
    if not _LEAST_BYTES <= memory <= _MOST_BYTES:
        raise InvalidProblem(f"{label} is {memory:,} bytes: give a size such as '24 GB'.")
    return Card("", memory)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\s_-]", "", name.lower())
