"""Solvers measured over many sizes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from threading import Event

from knaplab.instances import generate
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Outcome, Run
from knaplab.solvers.support.control import checked_control
from knaplab.solvers.table import TABLE


def sweep(
    sizes: Iterable[tuple[int, int]],
    solvers: Sequence[str],
    *,
    family: str = "uncorrelated",
    seed: int = 0,
    repeats: int = 3,
    ram_cap: float | str | None = None,
    time_limit: float | None = None,
    cancel: Event | None = None,
) -> Iterator[Run]:
    """Measure each solver at each (items, cells), yielding runs as they end.

    The budget is the cell count. A solver is not run where an earlier failure `rules_out` it.
    """
    control = checked_control(time_limit, ram_cap, None, 1)
    failures: list[Run] = []
    with Supervisor(cancel) as supervisor:
        for items, cells in sizes:
            problem = generate(family, items, cells, seed)
            for solver in (each for each in solvers for _ in range(repeats)):
                if any(rules_out(failure, solver, items, cells) for failure in failures):
                    continue
                run = supervisor.measure(problem, solver, replace(control, cells=cells))
                if run.outcome is Outcome.CANCELLED:
                    return
                if run.outcome is not Outcome.DONE:
                    failures.append(run)
                yield run


def rules_out(run: Run, solver: str, items: int, cells: float) -> bool:
    """Whether a run failed at a size no larger. Cells make only a grid solver's work larger."""
    is_as_wide = (
        cells >= run.problem.budget if TABLE[solver].uses_grid else cells == run.problem.budget
    )
    return (
        run.solver == solver
        and run.outcome is not Outcome.DONE
        and items >= len(run.problem)
        and is_as_wide
    )
