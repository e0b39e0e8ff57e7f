"""The grid algorithms step by step, for teaching: plain Python that yields a frame at each step.

Cells here count the memory that may be used, as in textbooks, and nothing is optimised.
"""

from collections.abc import Iterator
from typing import NamedTuple

from knaplab.problem import Problem

Cell = tuple[int, int]  # Row and column.
Row = tuple[int, ...]


class Subproblem(NamedTuple):
    """A node of Hirschberg's recursion: the items from ``start`` to ``stop``, and their budget."""

    start: int
    stop: int
    budget: int
    depth: int


class Frame(NamedTuple):
    """One step. ``saved`` is the plan so far, and ``best`` the optimum once it is known."""

    caption: str
    alive: int
    computed: int
    rows: tuple[Row, ...] = ()  # A row that is gone, or not yet made, is empty.
    target: Cell | None = None
    sources: tuple[Cell, ...] = ()
    parts: tuple[Subproblem, ...] = ()  # The last is the current one.
    profiles: tuple[Row, ...] = ()
    split: int | None = None
    saved: tuple[int, ...] = ()
    best: int | None = None


def columns(problem: Problem) -> tuple[list[str], list[int], list[int], int]:
    names = list(problem.names or (f"item {item}" for item in range(len(problem))))
    return names, problem.memory.tolist(), problem.runtime.tolist(), int(problem.budget)


def _next_row(above: Row, size: int, runtime: int) -> Row:
    return tuple(
        max(skip, above[cell - size] + runtime) if cell >= size else skip
        for cell, skip in enumerate(above)
    )


def table(problem: Problem) -> Iterator[Frame]:
    names, memory, runtime, budget = columns(problem)
    rows: list[Row] = [(0,) * (budget + 1)]
    cells = budget + 1
    yield Frame("With no items, no budget saves anything.", cells, 0, tuple(rows))
    for item, (name, size, gain) in enumerate(zip(names, memory, runtime, strict=True)):
        above, row = rows[-1], _next_row(rows[-1], size, gain)
        for cell, value in enumerate(row):
            cells += 1
            sources: tuple[Cell, ...] = ((item, cell),)
            caption = f"{name} does not fit in {cell}, so the cell above is copied: {value}."
            if cell >= size:
                sources += ((item, cell - size),)
                caption = (
                    f"With {cell} of memory: recompute {name} for {above[cell]}, or save it for "
                    f"{above[cell - size]} + {gain}. The better is {value}."
                )
                if above[cell] == above[cell - size] + gain:
                    caption = caption.replace("The better is", "It is a tie, at")
            so_far = (*rows, row[: cell + 1])
            yield Frame(caption, cells, cells - budget - 1, so_far, (item + 1, cell), sources)
        rows.append(row)

    saved: list[int] = []
    cell, path = budget, [(len(names), budget)]
    for item in reversed(range(len(names))):
        caption = f"Back: the cell equals the one above, so {names[item]} is recomputed."
        if (
            cell >= memory[item]
            and rows[item][cell - memory[item]] + runtime[item] == rows[item][cell]
        ):
            caption += " Saving it would do just as well: a tie goes to the earlier items."
        if rows[item + 1][cell] > rows[item][cell]:
            caption = f"Back: the cell beats the one above, so {names[item]} is saved."
            saved.insert(0, item)
            cell -= memory[item]
        frame = Frame(caption, cells, cells - budget - 1, tuple(rows), (item, cell), tuple(path))
        yield frame._replace(saved=tuple(saved), best=rows[-1][-1])
        path.append((item, cell))


def window(problem: Problem) -> Iterator[Frame]:
    names, memory, runtime, budget = columns(problem)
    row, width = (0,) * (budget + 1), budget + 1
    yield Frame("A row needs only the row above it.", width, 0, (row,))
    for item, name in enumerate(names):
        above, row = row, _next_row(row, memory[item], runtime[item])
        caption = f"The row for {name} is made from the one above. Older rows are gone."
        yield Frame(caption, 2 * width, (item + 1) * width, (*[()] * item, above, row))
    caption = f"The optimum is {row[-1]}, but with no table to walk back through, the plan is lost."
    rows = (*[()] * len(names), row)
    yield Frame(caption, width, len(names) * width, rows, (len(names), budget), best=row[-1])


def hirschberg(problem: Problem) -> Iterator[Frame]:
    names, memory, runtime, budget = columns(problem)
    waiting, computed = [Subproblem(0, len(names), budget, 0)], 0
    parts: tuple[Subproblem, ...] = ()
    saved: tuple[int, ...] = ()
    while waiting:
        start, stop, share, depth = part = waiting.pop()
        parts += (part,)
        if stop - start == 1:
            keep = memory[start] <= share and runtime[start] > 0
            saved += (start,) if keep else ()
            verdict = "is saved" if keep else "is recomputed"
            caption = f"{names[start]} needs {memory[start]} and has {share}, so it {verdict}."
            if runtime[start] <= 0:
                caption = (
                    f"{names[start]} costs nothing to recompute, so saving it would gain nothing."
                )
            best = None if waiting else sum(runtime[item] for item in saved)
            yield Frame(caption, 0, computed, parts=parts, saved=saved, best=best)
            continue
        middle = (start + stop) // 2
        profiles: tuple[Row, ...] = ()
        for side, half in (("left", range(start, middle)), ("right", range(middle, stop))):
            row = (0,) * (share + 1)
            for item in half:
                row = _next_row(row, memory[item], runtime[item])
            profiles, computed = (*profiles, row), computed + len(half) * len(row)
            listed = ", ".join(names[item] for item in half)
            caption = f"One row slides over the {side} half ({listed}): its best for every budget."
            alive = len(profiles) * len(row)
            frame = Frame(caption, alive, computed, parts=parts, profiles=profiles, saved=saved)
            yield frame
        together = [left + right for left, right in zip(profiles[0], row[::-1], strict=True)]
        split = together.index(max(together))
        caption = f"The sum peaks at {max(together)}: {split} goes left, {share - split} right."
        if (ties := together.count(max(together))) > 1:
            caption += f" {ties} splits tie for that, and any would do: this is the first."
        yield frame._replace(caption=caption, split=split)
        waiting += [
            Subproblem(middle, stop, share - split, depth + 1),
            Subproblem(start, middle, split, depth + 1),
        ]
