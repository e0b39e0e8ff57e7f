"""The solvers that a tab offers: ours, PyTorch's, and the functions that it was given."""

from collections.abc import Iterable, Sequence

from knaplab.solvers.functions.files import following_edits
from knaplab.solvers.functions.naming import Solver, available_solvers, solver_infos
from knaplab.solvers.table import TABLE, SolverInfo


class Roster:
    """A page deals only in these names, so nothing that it sends can become code."""

    def __init__(self, solvers: Solver | Iterable[Solver]) -> None:
        given = solver_infos(solvers)
        self.opening = tuple(info.name for info in given)
        self.functions = {info.name: info for info in given if info.name not in TABLE}
        self.rows = TABLE | self.functions
        self._newest = {name: following_edits(info) for name, info in self.functions.items()}

    def choices(self) -> list[tuple[str, str]]:
        return [(name, name) for name in (*available_solvers(), *self.functions)]

    def newest(self, names: Sequence[str]) -> list[SolverInfo]:
        """The solvers to run now. A function that was edited is the new one."""
        return [self._newest[name]() if name in self._newest else TABLE[name] for name in names]
