"""Sizes as sums of products, such as "2*batch*tokens*hidden + 4*hidden"."""

import math
from collections.abc import Mapping
from functools import cache

Values = Mapping[str, float]


def value_of(formula: str, values: Values) -> float:
    return sum(
        coefficient * math.prod(values[name] for name in names)
        for coefficient, names in _terms(formula)
    )


@cache
def _terms(formula: str) -> list[tuple[float, list[str]]]:
    products = (term.split("*") for term in formula.split(" + "))
    return [(float(coefficient), names) for coefficient, *names in products]
