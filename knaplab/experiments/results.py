"""`Results`, which `race` and `sweep` return, and the public `write` and `read_runs`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, overload

from knaplab import formats
from knaplab.errors import InvalidProblem
from knaplab.experiments.display import claims_table, markup, suite_views, verdicts
from knaplab.experiments.experiment import (
    CHARTS,
    Experiment,
    experiments,
    where_and_when,
)
from knaplab.experiments.repeating import repeating_code
from knaplab.experiments.report import report
from knaplab.experiments.run import Run
from knaplab.experiments.runs_file import holds_runs, parse_runs, runs_table
from knaplab.formats.files import naming, read_bytes, write_atomically
from knaplab.problem import as_plotly

if TYPE_CHECKING:
    import pandas
    import plotly.graph_objects


@dataclass(frozen=True, init=False, repr=False)
class Results(Sequence[Run]):
    """A sequence of runs. A slice is a `Results` too, and so is the sum of two."""

    runs: tuple[Run, ...]

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        vars(self)["runs"] = tuple(runs)
        if wrong := [run for run in self.runs if not isinstance(run, Run)]:
            raise InvalidProblem(f"runs holds {wrong[0]!r:.60}: give only knaplab.Run objects.")

    def __len__(self) -> int:
        return len(self.runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: int | slice) -> "Run | Results":
        if isinstance(index, str):
            raise TypeError(
                f"Results are in run order, with no keys. For {index!r}, use to_pandas()."
            )
        return Results(self.runs[index]) if isinstance(index, slice) else self.runs[index]

    def __add__(self, other: Iterable[Run]) -> "Results":
        return Results([*self, *other])

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each run, with the columns of the CSV."""
        import pandas

        frame = pandas.DataFrame(runs_table(self))
        # A run without a plan must not turn this column into objects, or count as True.
        return frame.astype({"within_budget": "boolean"}) if self.runs else frame

    def summary(self) -> "pandas.DataFrame":
        """A row for each solver, by which it is indexed: its faults, and its median costs.

        Runs from several machines stay apart, with their solvers numbered as in the display.
        """
        import pandas

        machines = {frozenset(run.origin.machine.items()) for run in self}
        runs = _overlaid(experiments(self)).runs if len(machines) > 1 else self.runs
        rows, columns = suite_views.summaries(runs), suite_views.SolverSummary._fields
        index = pandas.Index(list(rows), name="solver")
        return pandas.DataFrame(list(rows.values()), index, list(columns))

    def plot(self, chart: str | None = None) -> "plotly.graph_objects.Figure":
        """One of the tabs' charts. Several experiments share it, numbered as in the display.

        Parameters
        ----------
        chart
            For a race "memory" (the default), "time" or "plan". For a race on several problems
            "quality" (the default) or "time". For a sweep "time" (the default), "memory" or "map".
        """
        parts = experiments(self)
        kinds = {part.kind for part in parts}
        if kinds not in ({"race"}, {"suite"}, {"sweep"}):
            raise InvalidProblem(
                "Only experiments of one kind can be drawn together: plot a slice, or to_pandas()."
                if parts
                else "There are no runs to draw."
            )
        names = CHARTS[parts[0].kind][: None if len(parts) == 1 else 2]
        if chart is not None and chart not in names:
            raise InvalidProblem(f"chart is {chart!r:.60}: choose from {', '.join(names)}.")
        shown = parts[0] if len(parts) == 1 else _overlaid(parts)
        return as_plotly(shown.chart(chart or names[0]))

    def code(self) -> str:
        """Python source that measures the same again."""
        return repeating_code(experiments(self), self.runs)

    def _headed(self) -> list[tuple[str, Experiment]]:
        parts = experiments(self)
        if len(parts) == 1:
            return [(parts[0].title, parts[0])]
        return [
            (f"[{number}] {part.title} ({where_and_when(part.origin)})", part)
            for number, part in enumerate(parts, start=1)
        ]

    def __repr__(self) -> str:
        blocks = []
        for heading, part in self._headed():
            notes = [f"{line}\n{details}".strip() for line, details in verdicts.remarks(part.runs)]
            blocks += [heading, verdicts.as_text(*part.table()), part.sentence(), part.warning()]
            blocks += [*claims_table.as_lines(part.findings()), *notes]
        return "\n".join(filter(None, blocks)) or "<Results: no runs>"

    def _repr_html_(self) -> str:
        blocks = [
            f"<b>{markup.paragraph(heading)}</b>{markup.table(*part.table())}"
            f"{markup.paragraph(part.sentence())}{markup.paragraph(part.warning(), 'warning')}"
            f"{claims_table.as_html(findings) if (findings := part.findings()) else ''}"
            f"{verdicts.remarks_html(part.runs)}"
            for heading, part in self._headed()
        ]
        return markup.in_notebook("".join(blocks) or markup.paragraph("There are no runs."))


def _overlaid(parts: Sequence[Experiment]) -> Experiment:
    """Join experiments for one chart. Solvers are numbered, so that their medians stay apart."""
    whole = Experiment(
        [
            replace(run, solver=f"{run.solver} [{number}]")
            for number, part in enumerate(parts, start=1)
            for run in part.runs
        ]
    )
    whole.kind = parts[0].kind
    return whole


def write(thing: object, path: str | os.PathLike[str]) -> None:
    """Write a problem, a solution, or runs. A failure leaves an older file whole.

    Parameters
    ----------
    thing
        A `Problem`, a `Solution`, a `Run`, `Results`, a list of runs or of problems, or a
        checkpoint plan.
    path
        A name that ends in ".json" or ".csv", or for a report on runs in ".html". JSON keeps
        everything. A problem's CSV keeps its items, but not its budget or description.
    """
    file = Path(path)
    if file.suffix.lower() not in (".html", ".htm"):
        formats.write(thing, path)
        return
    things = list(thing) if isinstance(thing, Iterable) else [thing]
    runs = [each for each in things if isinstance(each, Run)]
    if not runs or len(runs) < len(things):
        raise InvalidProblem(
            f"Cannot write {file.name!r}: a report needs runs, such as those of knaplab.race."
        )
    write_atomically(file, report(runs))


def read_runs(path: str | os.PathLike[str]) -> Results:
    """Reopen runs that were written as JSON. Nothing in the file is ever run.

    Raises
    ------
    InvalidProblem
        If it holds no runs, is damaged, or has totals that do not follow from its plans.
    """
    with naming(Path(path).name):
        data = read_bytes(path)
        if is_ours := holds_runs(data):  # We write runs at any length, so they have no limit.
            data = Path(path).expanduser().read_bytes()
        return Results(parse_runs(data, is_limited=not is_ours))
