"""`race` and `sweep`: several solvers on some problems or over many sizes, sharing one worker."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from threading import Event, current_thread, main_thread
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.experiments.monitor import OnSample
from knaplab.experiments.results import Results
from knaplab.experiments.run import Outcome, Run, rules_out
from knaplab.experiments.supervisor import Supervisor
from knaplab.formats.examples import MAX_ITEMS, generate
from knaplab.problem import Problem, checked_problem, whole_number
from knaplab.progress import progress_bar
from knaplab.solvers.registry import SOLVERS, Solver, SolverInfo, solver_infos
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control, checked_control

OnUpdate = Callable[[Results], object]

_PROGRESS = "{desc} |{bar:20}| {n} of {total} runs, {elapsed}"


def race(
    problem: Problem | Iterable[Problem],
    solvers: Solver | Iterable[Solver] = SOLVERS,
    *,
    ram_cap: float | str | None = None,
    time_limit: float | None = 60,
    cells: int | None = None,
    threads: int = 1,
    on_sample: OnSample | None = None,
    on_update: OnUpdate | None = None,
    cancel: Event | None = None,
) -> Results:
    """Measure solvers on a problem, one after another. The options are those of `measure`.

    Ctrl-C, or ``cancel``, ends the race and returns what has finished.

    Parameters
    ----------
    problem
        One, or a list such as `suite`. The results of a list show as a summary of each solver.
        There, `dp` and `hirschberg` get the grid of torch.compile on a model, unless given cells.
    solvers
        Names and functions, as for `solve`.
    on_update
        Called with the results so far whenever they change, in place of the progress bar.
    """
    problems, infos = _listed(problem), solver_infos(solvers)
    control = checked_control(time_limit, ram_cap, cells, threads)
    kind, turns = "race" if len(problems) == 1 else "suite", [(p, control) for p in problems]
    return _measure_all(kind, turns, len(turns), infos, on_sample, on_update, cancel)


def _listed(given: Any) -> list[Problem]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    problems = list(given) if is_list else [given]
    if not problems:
        raise InvalidProblem("The list of problems is empty: give at least one.")
    if not any(isinstance(each, Problem) for each in problems):
        checked_problem(given)  # It has advice for what is often passed in their place.
    return list(map(checked_problem, problems))


def sweep(
    solvers: Solver | Iterable[Solver],
    *,
    items: int | Iterable[int] = (10, 30, 100, 300, 1000),
    cells: int | Iterable[int] = 100_000,
    repeats: int = 3,
    family: str = "uncorrelated",
    seed: int = 0,
    ram_cap: float | str | None = None,
    time_limit: float | None = 60,
    on_update: OnUpdate | None = None,
    cancel: Event | None = None,
) -> Results:
    """Measure solvers on a generated problem of each size. Other options are those of `race`.

    A solver that fails is not run again at that size or with more items, nor one of the grid
    solvers with more cells.

    Parameters
    ----------
    items, cells
        Every pair of these is a size. The budget is that many bytes, so a cell is one byte.
    family, seed
        As for `generate`.
    """
    infos, repeats = solver_infos(solvers), whole_number(repeats, "repeats", 1, 10_000)
    sizes = list(product(_sizes(items, "items", MAX_ITEMS), _sizes(cells, "cells", 10**17)))
    control = checked_control(time_limit, ram_cap, None, 1)
    problems = (
        (generate(family, count, budget, seed), replace(control, cells=budget))
        for count, budget in sizes
    )
    turns = [info for info in infos for _ in range(repeats)]
    return _measure_all("sweep", problems, len(sizes), turns, None, on_update, cancel)


def _sizes(given: int | Iterable[int], field: str, most: int) -> list[int]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    sizes = sorted({whole_number(size, field, 1, most) for size in listed})
    if not sizes:
        raise InvalidProblem(f"{field} is empty: give at least one size.")
    return sizes


def _measure_all(
    kind: str,
    problems: Iterable[tuple[Problem, Control]],
    problem_count: int,
    turns: Sequence[SolverInfo],
    on_sample: OnSample | None,
    on_update: OnUpdate | None,
    cancel: Event | None,
) -> Results:
    """Give each problem to each of ``turns``. A run that is stopped ends the results."""
    runs: list[Run] = []
    update, total = on_update or (lambda _: None), problem_count * len(turns)
    with (
        progress_bar(_PROGRESS, total=total, is_wanted=on_update is None, miniters=0) as bar,
        Supervisor(cancel, experiment=kind, on_poll=lambda: bar.update(0)) as supervisor,
        _ctrl_c_sets(supervisor.cancel),
    ):
        for info in turns:  # A function that cannot be sent should fail now, not halfway.
            supervisor.pack(info)
        failures: list[Run] = []
        for problem, control in problems:
            first = len(runs)
            for info in turns:
                if not any(
                    rules_out(run, info.name, len(problem), problem.budget) for run in failures
                ):
                    bar.desc = f"{info.name}, {len(problem):,} items"
                    own = _on_pytorchs_grid(problem, info, control) if kind == "suite" else control
                    measured = supervisor.measure(problem, info, own, on_sample)
                    runs.append(_noting_not_run(measured, runs, turns))
                    update(Results(runs))
                    if runs[-1].outcome is Outcome.CANCELLED:
                        break
                    # Only a sweep's problems are so alike that a larger one must fail too.
                    if runs[-1].outcome is not Outcome.DONE and kind == "sweep":
                        failures.append(runs[-1])
                bar.update()
            runs[first:] = supervisor.with_proofs(runs[first:])
            update(Results(runs))
            if runs[-1].outcome is Outcome.CANCELLED:
                break
    return Results(runs)


def _on_pytorchs_grid(problem: Problem, info: SolverInfo, control: Control) -> Control:
    """On models' exact grids, our grid solvers would take hours for a suite."""
    if info.uses_grid and not info.function and problem.full_memory and control.cells is None:
        return replace(control, cells=needs.cells_in_compile(problem))
    return control


def _noting_not_run(run: Run, earlier: Sequence[Run], turns: Sequence[SolverInfo]) -> Run:
    if run.outcome is not Outcome.CANCELLED:
        return run
    begun = {each.solver for each in (*earlier, run)}
    left = dict.fromkeys(info.name for info in turns if info.name not in begun)
    return replace(run, origin=replace(run.origin, not_run=tuple(left)))


@contextmanager
def _ctrl_c_sets(cancel: Event) -> Iterator[None]:
    """Make Ctrl-C set ``cancel``, since a KeyboardInterrupt would lose the finished runs."""
    if current_thread() is not main_thread():  # Only that one gets signals.
        yield
        return
    pressed = []

    def stop(*_: object) -> None:
        pressed.append(True)
        cancel.set()

    before = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if before is None else before)
    if pressed:
        print("\nInterrupted. The results keep the runs that had finished.", file=sys.stderr)
