"""Solvers measured over many sizes."""

from collections.abc import Iterable, Iterator, Sequence
from threading import Event

from knaplab.instances import generate
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Outcome, Run
from knaplab.solvers.support.control import checked_control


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

    The budget is the cell count. A solver that fails is dropped from every size that is at least
    as large in both.
    """
    control = checked_control(time_limit, ram_cap, None, 1)
    failures: dict[str, list[tuple[int, int]]] = {solver: [] for solver in solvers}
    with Supervisor(cancel) as supervisor:
        for items, cells in sizes:
            problem = generate(family, items, cells, seed)
            for solver in solvers:
                for _ in range(repeats):
                    if any(items >= n and cells >= c for n, c in failures[solver]):
                        break
                    run = supervisor.measure(problem, solver, control)
                    if run.outcome is Outcome.CANCELLED or supervisor.cancel.is_set():
                        return
                    if run.outcome is not Outcome.DONE:
                        failures[solver].append((items, cells))
                    yield run
