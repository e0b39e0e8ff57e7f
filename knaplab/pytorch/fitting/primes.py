"""Give each dimension a prime of its own. A size in the trace then factors into their names."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from knaplab.errors import InvalidProblem

_LEAST_PRIME = 11  # Smaller ones turn up as constants.


class NoFormula(InvalidProblem):
    """A model's operators or sizes change with its shape in some other way."""


class _Symbol(NamedTuple):
    """A dimension of ``unit`` times ``mark``. Nothing else is a multiple of its mark."""

    name: str
    mark: int
    unit: int


class Primes:
    """No prime is chosen that divides one of ``constants``."""

    def __init__(self, constants: Iterable[int], earlier: "Primes | None" = None) -> None:
        self._constants: set[int] = {*filter(None, constants)}
        self._symbols: list[_Symbol] = []
        if earlier:
            self._constants |= earlier._constants
            self._symbols += earlier._symbols

    def take(self, name: str, unit: int = 1, within: range = range(2**30)) -> int:
        """A value for a dimension: the least that is a multiple of ``unit``, and in a range."""
        start = max(_LEAST_PRIME, -(-within.start // unit))
        mark = next(filter(self._is_free, itertools.count(start)))
        if mark * unit not in within:
            raise NoFormula(f"it allows too few {name}")
        self.name(name, mark, unit)
        return mark * unit

    def name(self, name: str, mark: int, unit: int = 1) -> None:
        self._symbols.append(_Symbol(name, mark, unit))
        self._constants.add(mark)

    def halve(self, name: str, rows: int) -> tuple[int, int]:
        """Two sizes of pieces, the larger first, that add up to ``rows``. Both get the name."""
        for first in range(rows // 2 + 1, rows - _LEAST_PRIME):
            if self._is_free(first) and self._is_free(rows - first):
                self.name(name, first)
                self.name(name, rows - first)
                return first, rows - first
        raise NoFormula("it has too few rows")

    def formula(self, terms: Iterable[int], *factors: str) -> str:
        """For the sum of some sizes, times some more factors."""
        sums: Counter[tuple[str, ...]] = Counter()
        for size in filter(None, terms):
            names, units = list(factors), 1
            for name, mark, unit in self._symbols:
                while size % mark == 0:
                    size, units = size // mark, units * unit
                    names.append(name)
            sums[tuple(names)] += Fraction(size, units)  # type: ignore[assignment]
        return (
            " + ".join("*".join([f"{float(n):.17g}", *names]) for names, n in sums.items()) or "0"
        )

    def _is_free(self, number: int) -> bool:
        is_prime = all(number % factor for factor in range(2, math.isqrt(number) + 1))
        return is_prime and all(constant % number for constant in self._constants)
