"""Slow but surely right answers, and small helpers that several test folders share."""

import re
import time
import tracemalloc
from fractions import Fraction

import numpy as np
import psutil
import pytest

from knaplab import Problem
from knaplab.errors import TORCH_TO_COMPILE, shortfall

needs_compiler = pytest.mark.skipif(
    bool(shortfall(TORCH_TO_COMPILE)), reason=f"capture and compile need {TORCH_TO_COMPILE}"
)


def exact(numbers):
    return [Fraction(str(number)) for number in np.asarray(numbers).tolist()]


def every_plan(problem):
    """The memory and the runtime of all subsets."""
    plans = [(0, 0)]
    for size, cost in zip(exact(problem.memory), exact(problem.runtime), strict=True):
        plans += [(memory + size, runtime + cost) for memory, runtime in plans]
    return plans


def brute_force(problem):
    budget = Fraction(str(problem.budget))
    return max(runtime for memory, runtime in every_plan(problem) if memory <= budget)


def plan_totals(solution):
    """Check that a plan fits, and return the runtime that it saves."""
    problem = solution.problem
    assert sorted(solution.saved + solution.recomputed) == list(range(len(problem)))
    assert sum(exact(problem.memory[solution.is_saved])) <= Fraction(str(problem.budget))
    return sum(exact(problem.runtime[solution.is_saved]))


def hard_problem(items=120):
    """Huge sizes and runtimes a hair apart, so that no bound prunes and states keep doubling."""
    random = np.random.default_rng(0)
    memory = random.integers(10**13, 10**14, items)
    return Problem(memory, memory + random.integers(0, 3, items), int(memory.sum()) // 2)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def descendants(pid, word):
    """Live processes below ``pid`` with this word in their command line."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        try:
            if word in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def call(expression, send):
    """A handler for a `Child`, which must be able to import it."""
    return eval(expression, {"send": send})


def traced_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def broken_links(page):
    """The links of a page or a notebook that lead to no file, or to no heading in it."""

    def exists(target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not (path.exists() and anchor):
            return path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return anchor in (
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        )

    targets = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8"))
    if page.suffix == ".ipynb":  # Its code has calls such as steps[1](batch).
        targets = [each for each in targets if re.search(r"\.\w+(#|$)", each)]
    return [target for target in targets if not exists(target)]
