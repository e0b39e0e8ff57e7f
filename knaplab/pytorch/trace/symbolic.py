"""Cut a trace into its root, its layers and its head, with a formula for each size.

Each dimension of the traced model is a multiple of a prime of its own, so factoring a size in the
trace shows which dimensions it is a product of.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.trace import OUTSIDE, Sizes, Trace
from knaplab.peak.fit.template import HEAD, INNER, LAYER, NEVER, OUTER, OWN, ROOT, Part, Reference
from knaplab.pytorch.private.shape_only import TensorLayout
from knaplab.pytorch.trace.blocks import class_lines
from knaplab.pytorch.trace.recorder import Operation
from knaplab.pytorch.trace.signing import dropouts_in
from knaplab.pytorch.trace.traced_pass import TracedPass

_LEAST_PRIME = 11  # Smaller ones turn up as constants.
_UNLIKE = "its layers do not repeat"

Pieces = Mapping[str, tuple[int, int]]  # The two traced sizes, by the symbol for the later pieces.


class NoFormula(InvalidProblem):
    """A model's operators or sizes change with its shape in some other way."""


class _Symbol(NamedTuple):
    """A dimension of ``unit`` times ``mark``. Nothing else is a multiple of its mark."""

    name: str
    mark: int
    unit: int


class Primes:
    """The primes that stand for dimensions. None of them divides one of ``constants``."""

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
        """The formula for the sum of some sizes, times some named factors."""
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


def parts_of(done: TracedPass, layers: Sequence[str], primes: Primes, pieces: Pieces) -> list[Part]:
    """Cut a pass into parts. ``layers`` are the blocks that repeat: with none, it is all root."""
    trace = done.trace([])
    cut = _Cut(done, trace, layers)
    formulas = _formulas(done.recorder.operations, trace, primes, pieces)
    return [cut.part(position, formulas) for position in range(cut.head + 1)]


def sized_parts_of(done: TracedPass, trace: Trace, layers: Sequence[str]) -> list[Part]:
    """Cut a pass into parts that keep its own sizes, as constants."""
    cut = _Cut(done, trace, layers)
    sizes = {name: list(map(str, own.tolist())) for name, own in trace.sizes._asdict().items()}
    return [cut.part(position, sizes) for position in range(cut.head + 1)]


def _formulas(
    operations: list[Operation], trace: Trace, primes: Primes, pieces: Pieces
) -> dict[str, list[str]]:
    made = defaultdict(list)
    for born, size in zip(trace.structure.born, trace.sizes.tensor.tolist(), strict=True):
        made[born].append(size)
    touched = [(*made[n], *_bytes_in(each.key)) for n, each in enumerate(operations)]
    repeats = _repeats(touched, pieces)
    formula = cache(primes.formula)
    formulas = {
        name: [formula((size,)) for size in column.tolist()]
        for name, column in trace.sizes._asdict().items()
    }
    for n, (operation, sizes) in enumerate(zip(operations, touched, strict=True)):
        formulas["flops"][n] = formula((operation.flops,), *repeats[n])
        formulas["moved"][n] = formula(sizes if operation.moved else (), *repeats[n])
        if operation.workspace == operation.moved > 0:
            formulas["workspace"][n] = formula(sizes)
    return formulas


def _bytes_in(key: Any) -> Iterator[int]:
    """What an operator reads of each argument."""
    if isinstance(key, TensorLayout):
        sides = (side for side, stride in zip(key.shape, key.stride, strict=True) if stride)
        yield math.prod(sides) * key.dtype.itemsize
    elif type(key) is tuple:
        yield from (size for each in key for size in _bytes_in(each))


def _repeats(touched: list[tuple[int, ...]], pieces: Pieces) -> list[list[str]]:
    """The counts that multiply each operation's work. The second piece stands for later ones."""
    repeats: list[list[str]] = [[] for _ in touched]
    for name, (first, second) in pieces.items():
        marked = [
            (n, any(size % second == 0 for size in sizes if size))
            for n, sizes in enumerate(touched)
            if any(size % first == 0 or size % second == 0 for size in sizes if size)
        ]
        for is_second, run in itertools.groupby(marked, lambda each: each[1]):
            numbers = [n for n, _ in run]
            for n in range(numbers[0], numbers[-1] + 1) if is_second else ():
                repeats[n].append(name)
    return repeats


class _Cut:
    """Which part each operation, tensor, block and module belongs to, by its position."""

    def __init__(self, done: TracedPass, trace: Trace, layers: Sequence[str]) -> None:
        structure = self._structure = trace.structure
        self._layers, self.head = layers, len(layers) + bool(layers)
        self._edges = self._stretches(done)
        positions = [*range(self.head + 1), *range(self.head - 1, -1, -1)]
        self._of_operation = np.repeat(positions, np.diff(self._edges))
        self._of_tensor = self._of_operation[structure.born]
        self._classes = class_lines(done.model)
        self._dropouts = dropouts_in(list(done.model.modules()))
        self._of_class = self._by_path([line.partition(" ")[0] for line in self._classes])
        self._of_block = self._by_path([block.path for block in structure.blocks])
        self._of_call = self._of_block[[call.block for call in structure.calls]]
        owned = np.append(self._of_block, 0)[structure.resident_block]
        is_late = (structure.resident_block == OUTSIDE) & (np.maximum.accumulate(owned) > 0)
        self._of_resident = np.where(is_late, self.head, owned)

        end = len(structure.ops)
        # The loss's own gradient lives until the backward pass returns, whichever part runs last.
        is_seed = (structure.born == structure.backward_start + 1) & (structure.dies == end - 1)
        mortal = np.flatnonzero((structure.dies < end) & ~is_seed)
        self._deaths = list(zip(mortal.tolist(), structure.dies[mortal] - 1, strict=True))
        self._saves = [
            (
                self._of_operation[until - 1] if call == OUTSIDE else self._of_call[call],
                t,
                call,
                until,
            )
            for t, call, until in zip(
                structure.saved, structure.saver, structure.released, strict=True
            )
        ]
        self._gradients = list(zip(structure.gradients, structure.accumulated - 1, strict=True))
        uses = [(self._of_operation[m], t) for t, m in (*self._deaths, *self._gradients)]
        uses += [(position, t) for position, t, _, _ in self._saves]
        uses += [(self._of_call[n], t) for n, c in enumerate(structure.calls) for t in c.inputs]
        self._shared: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for user, tensor in sorted(set(uses)):
            self._shared[self._of_tensor[tensor], self._whose(user, tensor)].append(tensor)

    def _stretches(self, done: TracedPass) -> list[int]:
        """The first operation of each stretch, and the end."""
        end = len(self._structure.ops)
        calls = [call for call in done.recorder.calls if done.paths[call.block] in self._layers]
        if not self._layers:
            return [0, end]
        if [done.paths[call.block] for call in calls] != list(self._layers):
            raise NoFormula(_UNLIKE)
        left = end - 1 if calls[0].left == NEVER else calls[0].left
        edges = [0, *(call.start for call in calls), calls[-1].end]
        edges += [*(call.returned for call in reversed(calls)), left, end]
        if edges != sorted(edges):
            raise NoFormula(_UNLIKE)
        return edges

    def _by_path(self, paths: list[str]) -> Any:
        """Whatever is in no layer is the root's if it comes before them, and else the head's."""
        inside = [
            next((n + 1 for n, own in enumerate(self._layers) if f"{p}.".startswith(f"{own}.")), 0)
            for p in paths
        ]
        return np.where(
            inside, inside, self.head * np.maximum.accumulate([0, *inside])[1:].clip(0, 1)
        )

    def _whose(self, user: int, tensor: int) -> str:
        owner = self._of_tensor[tensor]
        relations = {user - 1: OUTER, user + 1: INNER, 0: ROOT, user: OWN}
        if owner not in relations and (user, owner) != (0, self.head):
            raise NoFormula(_UNLIKE)
        return relations.get(owner, HEAD)

    def part(self, position: int, formulas: dict[str, list[str]]) -> Part:
        structure = self._structure
        operations, tensors, blocks, calls, residents, classes = (
            np.flatnonzero(owners == position).tolist()
            for owners in (
                self._of_operation,
                self._of_tensor,
                self._of_block,
                self._of_call,
                self._of_resident,
                self._of_class,
            )
        )
        operation, block, call = map(_Numbers, (operations, blocks, calls))
        module = {number: n for n, number in enumerate(classes)}
        own_tensor = {tensor: n for n, tensor in enumerate(tensors)}

        def reference(tensor: int) -> Reference:
            whose = self._whose(position, tensor)
            if whose in (OWN, ROOT):  # The root's first tensors are the first of all.
                return whose, own_tensor.get(tensor, int(tensor))
            return whose, self._shared[self._of_tensor[tensor], whose].index(tensor)

        def general(text: str) -> str:
            path = self._layers[position - 1] if 0 < position < self.head else ""
            return text.replace(path, f"{path.rpartition('.')[0]}.{LAYER}", 1) if path else text

        sides = np.repeat(
            self._of_block, [sum(n for _, n in b.arguments) for b in structure.blocks]
        )
        rows = {"tensor": tensors, "resident": residents, "overhead": blocks}
        rows["dimensions"] = np.flatnonzero(sides == position).tolist()
        end = len(structure.ops)
        return Part(
            turn=self._edges[position + 1] - self._edges[position],
            backward_start=operation.get(structure.backward_start, NEVER),
            modules=[general(structure.modules[m]) for m in operations],
            ops=[structure.ops[m] for m in operations],
            dispatches=structure.dispatches[operations].tolist(),
            is_savable=structure.is_savable[operations].tolist(),
            born=[operation[m] for m in structure.born[tensors]],
            deaths=[(reference(t), operation[m]) for t, m in self._deaths if m in operation],
            saves=[
                (reference(t), call[saver], operation[NEVER if until >= end else until - 1])
                for user, t, saver, until in self._saves
                if user == position
            ],
            gradients=[(reference(t), operation[m]) for t, m in self._gradients if m in operation],
            shared={
                whose: [own_tensor[t] for t in self._shared[position, whose]]
                for whose in (HEAD, OUTER, INNER)
            },
            calls=[
                (
                    block[c.block],
                    operation[c.start],
                    operation[c.start] + c.stop - c.start,
                    operation[c.start] + c.end - c.start,
                    operation[c.replay],
                    list(map(reference, c.inputs)),
                )
                for c in (structure.calls[n] for n in calls)
            ],
            blocks=[
                b._replace(path=general(b.path)) for b in (structure.blocks[n] for n in blocks)
            ],
            residents=[
                (
                    block[structure.resident_block[n]],
                    int(structure.resident_width[n]),
                    bool(structure.resident_trains[n]),
                )
                for n in residents
            ],
            classes=[general(self._classes[n]) for n in classes],
            dropouts=[(module[n], name) for n, name in self._dropouts if n in module],
            sizes={
                name: [formulas[name][n] for n in rows.get(name, operations)]
                for name in Sizes._fields
            },
        )


class _Numbers(dict[int, int]):
    """A part's own numbers for some of a trace's. -1, which means none, stays as it is."""

    def __init__(self, own: list[int]) -> None:
        super().__init__({number: n for n, number in enumerate(own)} | {NEVER: NEVER})

    def __missing__(self, _: int) -> int:
        raise NoFormula(_UNLIKE)
