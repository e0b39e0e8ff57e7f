"""`knaplab bench`: our solvers and planners beside their peers, with every answer checked.

This module has what all suites share: timing, checking and printing.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def timed(work: Callable[[], T], seconds: float = 0.1) -> tuple[float, T]:
    """The median time of as many calls as fit in ``seconds``, and the last result."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
    return statistics.median(times), result


def counting(items: Iterable[T], name: str) -> Iterable[T]:
    return tqdm(list(items), desc=name, leave=False, disable=None)


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 9.95 else f"{ratio:.2g}×"


class Report:
    """Prints Markdown. A missed target is reported; only a wrong answer fails the run."""

    def __init__(self) -> None:
        self.all_right = True

    def check(self, right: bool, what: str) -> None:
        if not right:
            self.all_right = False
            print(f"WRONG: {what}", file=sys.stderr)

    def table(self, title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]
        print(f"\n### {title}\n", *lines, "", sep="\n", flush=True)

    def target(self, target: str, figure: str, met: bool) -> None:
        print(f"- {target}: {figure} ({'met' if met else 'NOT MET'})", flush=True)

    def skip(self, what: str, fix: str) -> None:
        print(f"\nSkipped {what}: {fix}", flush=True)
