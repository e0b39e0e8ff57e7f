"""A race on many problems: a summary of each solver, and charts against the budget."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from knaplab.experiments.display import markup, style
from knaplab.experiments.display.style import Figure, Part
from knaplab.experiments.display.verdicts import Table
from knaplab.experiments.run import WRONG_VALUE, Judgement, Outcome, Run, Standing, judge
from knaplab.formats.problems import ProblemOutline
from knaplab.units import format_seconds, format_share, format_size

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "hexagon")


class SolverSummary(NamedTuple):
    """One solver's runs. The counts of faults overlap in no run.

    Attributes
    ----------
    failed
        Runs that timed out, ran out of memory, crashed, or returned a value above the optimum.
    over_budget, worst_excess
        Plans that pass the budget, and the largest share by which one does.
    short, worst_gap
        Plans that fit and spare less than the best known, and the largest share that one misses.
    median_seconds, median_peak_bytes
        Of the runs that finished, or None if none did.
    """

    runs: int
    failed: int
    over_budget: int
    worst_excess: float
    short: int
    worst_gap: float
    median_seconds: float | None
    median_peak_bytes: float | None

    @classmethod
    def of(cls, judged: Sequence[Judgement]) -> "SolverSummary":
        done = [each for each in judged if each.is_finished and each.fault != WRONG_VALUE]
        over = [_excess(each.run) for each in done if each.standing is Standing.OVER_BUDGET]
        gaps = [gap for each in done if (gap := each.shortfall) and gap > 0]
        return cls(
            runs=len(judged),
            failed=len(judged) - len(done),
            over_budget=len(over),
            worst_excess=max(over, default=0.0),
            short=len(gaps),
            worst_gap=max(gaps, default=0.0),
            median_seconds=median(each.run.seconds for each in done) if done else None,
            median_peak_bytes=median(each.run.peak_bytes for each in done) if done else None,
        )


def _excess(run: Run) -> float:
    return ((run.memory or 0) - run.problem.budget) / (run.problem.budget or run.memory or 1)


def _by_solver(runs: Sequence[Run]) -> dict[str, list[Judgement]]:
    """A run that the user stopped says nothing about its solver, and is left out."""
    groups = defaultdict(list)
    for each in judge(runs):
        if each.run.outcome is not Outcome.CANCELLED:
            groups[each.run.solver].append(each)
    return groups


def summaries(runs: Sequence[Run]) -> dict[str, SolverSummary]:
    return {solver: SolverSummary.of(own) for solver, own in _by_solver(runs).items()}


def table(runs: Sequence[Run]) -> Table:
    def counted(count: int, worst: float) -> str:
        return f"{count:,} ({format_share(worst)})" if count else "0"

    rows = [
        [
            solver,
            f"{each.runs:,}",
            f"{each.failed:,}",
            counted(each.over_budget, each.worst_excess),
            counted(each.short, each.worst_gap),
            "–" if each.median_seconds is None else format_seconds(each.median_seconds),
            "–" if each.median_peak_bytes is None else format_size(each.median_peak_bytes),
        ]
        for solver, each in summaries(runs).items()
    ]
    counts = ["Runs", "Failed", "Over budget (worst)", "Short (worst gap)"]
    return ["Solver", *counts, "Median time", "Median peak RAM"], rows


def faults_html(runs: Sequence[Run]) -> str:
    """A folded table of the runs that did not end with the best plan."""
    rows = [
        [each.run.solver, _title(each.run), _budget(each.run), each.fault or str(each)]
        for own in _by_solver(runs).values()
        for each in own
        if each.fault or each.shortfall
    ]
    listed = markup.table(("Solver", "Problem", "RAM budget", "Result"), rows)
    return listed and markup.folded(f"Runs that gave no best plan ({len(rows):,})", listed)


def _title(run: Run) -> str:
    return run.problem.title or f"{len(run.problem):,} items"


def _share(run: Run) -> float | None:
    return None if isinstance(run.problem, ProblemOutline) else markup.budget_share(run.problem)


def _budget(run: Run) -> str:
    share = _share(run)
    return format_size(run.problem.budget) + (f" ({format_share(share)})" if share else "")


def against_budget(runs: Sequence[Run], quantity: str) -> Figure:
    """Each finished run's "quality" or "time", at its budget's share of the problem's total."""
    groups = _by_solver(runs)
    colours, traces = style.solver_colours(groups), list[Part]()
    for number, (solver, own) in enumerate(groups.items()):
        drawn = [each for each in own if each.is_finished and each.best]
        # Open marks of falling size stay visible where solvers agree.
        line = {"width": 1.5, "color": colours[solver]}
        marker = {"color": colours[solver], "size": max(6, 15 - 3 * number), "line": line}
        symbol = _SYMBOLS[number % len(_SYMBOLS)] + "-open"
        traces.append(
            {
                "name": style.plain(solver, 40),
                "mode": "markers",
                "x": [_share(each.run) for each in drawn],
                "y": [e.run.seconds if quantity == "time" else _quality(e) for e in drawn],
                "marker": marker
                | {"symbol": ["x-thin" if each.fault else symbol for each in drawn]},
                "hovertext": [_described(each) for each in drawn],
                "hoverinfo": "text+name",
                "cliponaxis": False,
            }
        )
    title = "Quality against budget (× is over budget)"
    up: Part = {"title": {"text": "Runtime spared, as a share of the best"}, "tickformat": ".4~%"}
    if quantity == "time":
        seconds = [max(y, 1e-7) for trace in traces for y in trace["y"]] or [1]
        title = "Time against budget (measured)"
        up = style.log_axis("Time (log scale)", min(seconds) / 4, 4 * max(seconds), format_seconds)
    across = {"title": {"text": "RAM budget"}, "tickformat": ".0%", "rangemode": "tozero"}
    return style.figure(title, traces, across, up, showlegend=True, height=380)


def _quality(judgement: Judgement) -> float:
    best = judgement.best.runtime_saved if judgement.best else 0
    return (judgement.run.runtime_saved or 0) / best if best else 1.0


def _described(judgement: Judgement) -> str:
    run = judgement.run
    lines = f"{_title(run)}, {_budget(run)}", f"{judgement}, in {format_seconds(run.seconds)}"
    return "<br>".join(map(style.plain, lines))
