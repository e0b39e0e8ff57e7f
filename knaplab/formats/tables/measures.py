"""The units that a table's header and cells may carry."""

import re
from typing import NamedTuple

from knaplab.units import BYTE_UNITS


class Unit(NamedTuple):
    """A unit's usual spelling, what it measures, and its size in the smallest unit of that."""

    symbol: str
    measures: str
    factor: int


def _spellings(unit: Unit, *others: str) -> dict[str, Unit]:
    return dict.fromkeys((unit.symbol.casefold(), *others), unit)


_BYTES = {
    **BYTE_UNITS,
    **{
        f"{prefix}{word}": step**power
        for step, prefixes in (
            (1000, "kmgt"),
            (1000, ("kilo", "mega", "giga", "tera")),
            (1024, ("kibi", "mebi", "gibi", "tebi")),
        )
        for power, prefix in enumerate(prefixes, start=1)
        for word in ("byte", "bytes")
    },
}
_UNITS = {
    **{name: Unit(name, "bytes", factor) for name, factor in _BYTES.items()},
    **_spellings(Unit("ns", "time", 1), "nsec", "nanoseconds"),
    **_spellings(Unit("µs", "time", 10**3), "us", "usec", "microseconds"),
    **_spellings(Unit("ms", "time", 10**6), "msec", "millis", "milliseconds"),
    **_spellings(Unit("s", "time", 10**9), "sec", "secs", "second", "seconds"),
    **_spellings(Unit("min", "time", 60 * 10**9), "mins", "minutes"),
    **{
        f"{prefix.lower()}{word}": Unit(f"{prefix}FLOPs", "FLOPs", 1000**power)
        for power, prefix in enumerate(("", *"kMGTP"))
        for word in ("flop", "flops")
    },
}
_UNCLEAR_SIZE = re.compile(
    r"[kmgt]i?o?|[a-z]{0,4}bits?|thousands?|[mb]illions?"
    r"|[x×]?(?:1[0,.']*0s?|(?:10\^|2\^|1e)\d+)",
    re.IGNORECASE,
)


def find_unit(text: str) -> Unit | None:
    """Look up a unit, in any letter case."""
    return _UNITS.get(text.casefold())


def is_unclear_size(text: str) -> bool:
    """Whether this is a scale such as "M", "Gbit" or "x1000", which must not pass for bytes."""
    return bool(_UNCLEAR_SIZE.fullmatch(text))
