"""Problems that need no file: the bundled knapsacks of real models, and seeded families.

The families are the classic ones of the knapsack literature, one like a transformer, and three in
which every item has the same ratio, so that bounds prune nothing.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem
from knaplab.formats import read
from knaplab.problem import Problem, ReadOnlyDict, whole_number
from knaplab.units import Integers, as_fraction, parse_size

_MODELS = Path(__file__).with_name("models")
FAMILIES = (
    "uncorrelated",
    "weakly-correlated",
    "strongly-correlated",
    "inversely-correlated",
    "subset-sum",
    "transformer-like",
    "odd-one-out",
    "powers-of-two",
    "bandwidth-bound",
)
MAX_ITEMS = 10_000_000
_MAX_BUDGET = 10**17

Draw = Callable[[int, int, int], Integers]

# An operation, its size in hidden states, and its runtime for each unit of size.
_LAYER = (
    ("norm", 1, 0),
    ("qkv", 3, 8),
    ("attention", 1, 12),
    ("attn_out", 1, 8),
    ("mlp_up", 4, 8),
    ("activation", 4, 0),
    ("mlp_down", 1, 32),
)


def example_names() -> tuple[str, ...]:
    """Return the names that `example` takes, in alphabetical order."""
    return tuple(sorted(path.stem for path in _MODELS.glob("*.json")))


def example(name: str) -> Problem:
    """Return the knapsack that PyTorch built for one training step of a real model.

    Parameters
    ----------
    name
        One of `example_names`, such as "llama3-8b".

    Returns
    -------
    Problem
        Memory in bytes and runtime in FLOPs, under a budget of 30%.
    """
    names = example_names()
    if name not in names:
        raise InvalidProblem(f"There is no example {name!r:.60}: choose from {', '.join(names)}.")
    return _read_model(name)


def suite() -> list[Problem]:
    """Return the bundled models, each at the budgets that reach PyTorch's knapsack.

    Those are the multiples of 5% up to a model's ``knapsack_used_up_to``.
    """
    return [
        model.with_budget(f"{percent}%")
        for model in map(example, example_names())
        for percent in range(5, 100, 5)
        if percent / 100 <= (model.knapsack_used_up_to or 0)
    ]


@cache
def _read_model(name: str) -> Problem:
    return read(_MODELS / f"{name}.json")


def generate(
    family: str,
    items: int = 100,
    budget: float | str = 3_800_000,
    seed: int = 0,
    *,
    total: float | str | None = None,
) -> Problem:
    """Make a seeded problem.

    Parameters
    ----------
    family
        "uncorrelated", "weakly-correlated", "strongly-correlated", "inversely-correlated",
        "subset-sum", "transformer-like", "odd-one-out", "powers-of-two" or "bandwidth-bound". The
        first word is enough.
    seed
        The same arguments give the same problem on every machine.
    total
        About what the items' sizes add up to. With it, the items do not depend on the budget, which
        may then be a percentage of them. The default is twice the budget.
    """
    family = _full_name(family)
    items, seed = whole_number(items, "items", 0, MAX_ITEMS), whole_number(seed, "seed", 0)
    field, given = ("budget", budget) if total is None else ("total", total)
    size = parse_size(given, field)
    if size > _MAX_BUDGET:
        raise InvalidProblem(f"{field} is {given}: a family takes at most 1e17 bytes.")
    problem = _items(family, items, size if total is None else as_fraction(size) / 2, seed)
    problem = problem.with_budget(budget)
    if total is None or size == 2 * problem.budget:
        return problem
    return problem._described(about=ReadOnlyDict(problem.about, total=str(size)))


def _items(family: str, items: int, room: float | Fraction, seed: int) -> Problem:
    """Items that take about twice ``room``, under no budget yet."""
    bits = np.random.PCG64(seed)

    def draw(low: int, high: int, count: int) -> Integers:
        # Raw bits: NumPy keeps their stream from release to release, unlike its distributions'.
        return (bits.random_raw(count) % np.uint64(high - low + 1)).astype(np.int64) + low

    title, about = f"{family}, seed {seed}", {"family": family, "seed": str(seed)}
    largest = max(2, int(4 * room) // max(1, items))
    if family in _ONE_RATIO:
        memory = _ONE_RATIO[family](items, int(room), draw)
        return Problem(memory, memory, 0, title=title, about=about)
    if family != "transformer-like":
        return Problem(*_classic(family, items, largest, draw), 0, title=title, about=about)
    width = len(_LAYER)
    ops = [_LAYER[item % width][0] for item in range(items)]
    modules = [f"layers.{item // width}" for item in range(items)]
    names = [f"{module}.{op}" for module, op in zip(modules, ops, strict=True)]
    memory, runtime = (np.resize(kinds, items) for kinds in _layer_kinds(largest, draw))
    return Problem(memory, runtime, 0, names, ops=ops, modules=modules, title=title, about=about)


def _full_name(family: object) -> str:
    wanted = str(family).lower().replace("_", "-").replace(" ", "-")
    for name in FAMILIES:
        if wanted in (name, name.split("-")[0]):
            return name
    raise InvalidProblem(f"family is {family!r}: choose from {', '.join(FAMILIES)}.")


def _classic(family: str, items: int, largest: int, draw: Draw) -> tuple[Integers, Integers]:
    tenth = max(1, largest // 10)
    if family == "inversely-correlated":
        runtime = draw(1, max(2, largest - 2 * tenth), items)
        return runtime + tenth, runtime
    memory = draw(1, largest, items)
    if family == "uncorrelated":
        return memory, draw(1, max(1000, largest), items)
    if family == "weakly-correlated":
        return memory, np.maximum(1, memory + draw(-tenth, tenth, items))
    return memory, memory + (tenth if family == "strongly-correlated" else 0)


def _layer_kinds(largest: int, draw: Draw) -> tuple[Integers, Integers]:
    """As in real models, several kinds share a ratio and the cheap ones have a runtime of 1."""
    _, widths, rates = (np.array(column) for column in zip(*_LAYER, strict=True))
    hidden = max(1, int(largest / 2 / widths.mean()))
    memory = widths * hidden + draw(0, hidden // 16, len(_LAYER))
    return memory, np.maximum(1, memory * rates)


def _odd_one_out(items: int, budget: int, draw: Draw) -> Integers:
    """Multiples of one number and a single 1, which together cannot fill the budget."""
    factor = next((factor for factor in range(3, 100) if budget % factor > 1), 3)
    memory = factor * draw(1, max(2, 4 * budget // (factor * max(1, items))), items)
    memory[:1] = 1
    return memory


def _powers_of_two(items: int, budget: int, draw: Draw) -> Integers:
    """Runs of up to 12 sizes that double, each from a seed of its own."""
    mean = 2 * budget // max(1, items)
    length = max(1, min(12, items // 2, mean.bit_length() - 5))
    doublings = np.arange(items) % length
    middle = max(2, 2 * budget // max(1, int((1 << doublings).sum())))
    seeds = draw(middle - middle // 4, middle + middle // 4, items // length + 1)
    return seeds.repeat(length)[:items] << doublings


def _bandwidth_bound(items: int, budget: int, draw: Draw) -> Integers:
    """A transformer's tensors, each a few bytes over a multiple of a power of two."""
    widths = np.resize([width for _, width, _ in _LAYER], items)
    hidden = max(1, 2 * budget // max(1, int(widths.sum())))
    unit = 1 << max(0, hidden.bit_length() - 6)
    sizes: NDArray[np.int64] = widths * (hidden // unit * unit) + draw(0, min(63, unit - 1), items)
    return sizes


_ONE_RATIO = {
    "odd-one-out": _odd_one_out,
    "powers-of-two": _powers_of_two,
    "bandwidth-bound": _bandwidth_bound,
}
