"""Runs in words: the sentence on a race, the table, and what went wrong."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from knaplab.experiments.display import markup
from knaplab.experiments.run import Judgement, Outcome, Run, Standing, judge, typical
from knaplab.solvers.registry import TABLE
from knaplab.units import format_runtime, format_seconds, format_share, format_size

Table = tuple[list[str], list[list[str]]]

_COLUMNS = ["Solver", "Outcome", "Time", "Peak RAM", "Runtime saved", "Gap to the best"]
_seconds = attrgetter("seconds")
_CRASH_VERBS = ("raised", "returned", "crashed", "could not")


def sentence(runs: Sequence[Run]) -> str:
    """What happened in a race."""
    judged = judge(runs)
    clauses = [_failure(each) for each in judged if not each.is_finished]
    done = [each for each in judged if each.is_finished]
    winners = [each.run for each in done if each.has_best_plan]
    winner = min(winners, key=_seconds, default=None)
    leanest = min(winners, key=lambda run: run.peak_bytes, default=None)
    rows = {run.solver: TABLE[run.solver] for run in runs if run.solver in TABLE}
    ran_out = [run.solver for run in runs if run.outcome is Outcome.OUT_OF_MEMORY]
    table_died = any(rows[name].keeps_table for name in ran_out if name in rows)
    for each in done:
        run, row = each.run, rows.get(each.run.solver)
        if each.standing is Standing.OVER_BUDGET:
            clauses.append(f"{run.solver} went {each}")
        elif run is not winner and (not winner or not row or (table_died and row.uses_grid)):
            clauses.append(
                f"{run.solver} finished {_cost(run)}"
                + f", {each}" * bool(each.shortfall or run.is_value_alone)
            )
    if winner:
        verb = "was the fastest to find" if len(winners) > 1 else "found"
        is_proved = any(each.standing is Standing.OPTIMAL for each in done)
        plan = "the optimum" if is_proved else "the best plan, not proved optimal,"
        plan += "," * (is_proved and len(winners) > 1)
        rival = min((run for run in winners if run is not winner), key=_seconds, default=None)
        beside = f", ahead of {rival.solver}'s {format_seconds(rival.seconds)}" if rival else ""
        clauses.append(f"{winner.solver} {verb} {plan} {_cost(winner)}{beside}")
    if winner and leanest and len(winners) > 1:
        clauses.append(
            "no solver with as good a plan needed less memory"
            if leanest.peak_bytes == winner.peak_bytes
            else f"{leanest.solver} was the leanest, {_cost(leanest)}"
        )
    return "; ".join(clauses) + "." if clauses else ""


def _cost(run: Run) -> str:
    memory = format_size(run.peak_bytes) if run.peak_bytes else "too little memory to measure"
    return f"in {format_seconds(run.seconds)} with {memory}"


def _failure(judgement: Judgement) -> str:
    run = judgement.run
    after, cause = f"after {format_seconds(run.seconds)}", run.message.partition("\n")[0]
    words = {
        Outcome.OUT_OF_MEMORY: f"ran out of memory {after} (it {cause})",
        Outcome.TIMED_OUT: f"ran out of time {after}",
        Outcome.CANCELLED: "was stopped",
        # Files of the first version give the cause as a sentence of its own.
        Outcome.CRASHED: cause if cause.startswith(_CRASH_VERBS) else f"crashed: {cause}",
    }[run.outcome]
    return f"{run.solver} {words}" + ", but had the best plan by then" * judgement.has_best_plan


def not_run(solvers: Sequence[str]) -> str:
    return f"Not run: {', '.join(solvers)}." if solvers else ""


def table(runs: Sequence[Run], *, with_sizes: bool, left: Sequence[str] = ()) -> Table:
    """A row for each solver on each problem. Of several repeats, the typical one is shown.

    ``left`` are the solvers that were not run.
    """
    repeats = defaultdict(list)
    for each in judge(runs):
        run = each.run
        repeats[
            run.problem, run.solver, run.ram_cap, run.time_limit, run.cells, run.threads
        ].append(each)
    rows = []
    for group in repeats.values():
        shown = typical(group)
        assert shown is not None
        size = [f"{len(shown.run.problem):,}", f"{shown.run.problem.budget:,}"]
        rows.append([*size, *_row(shown), str(len(group))] if with_sizes else _row(shown))
    for name in left:
        row = [name, "not run", *"–––––"]
        rows.append(["–", "–", *row, "0"] if with_sizes else row)
    head = [*_COLUMNS, "Budget used"]
    return ["Items", "Budget", *head, "Runs"] if with_sizes else head, rows


def _row(judgement: Judgement) -> list[str]:
    run = judgement.run
    outcome = run.outcome.words
    if run.solver in TABLE and TABLE[run.solver].uses_threads:
        outcome += " (1 thread)" if run.threads == 1 else f" ({run.threads} threads)"
    cells = [run.solver, outcome, format_seconds(run.seconds), format_size(run.peak_bytes)]
    saved, used, budget = "–", "–", run.problem.budget
    if run.runtime_saved is not None:
        saved = format_runtime(run.runtime_saved, run.problem.runtime_unit)
    if run.memory is not None:
        used = format_size(run.memory) + (
            f" ({format_share(run.memory / budget)})" if budget else ""
        )
    return [*cells, saved, str(judgement), used]


def remarks(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """A line and its details for runs with a message: one for each solver and way of ending."""
    with_sizes = len({run.problem for run in runs}) > 1
    found: dict[object, tuple[str, str]] = {}
    for each in judge(runs):
        run = each.run
        first, _, rest = run.message.partition("\n")
        if run.solver in TABLE and run.outcome is Outcome.OUT_OF_MEMORY:
            rest = ""  # That is the expected result, and PyTorch's traceback adds nothing.
        details = "\n\n".join(filter(None, [rest, run.printed and f"It printed:\n{run.printed}"]))
        is_news = each.is_finished or run.outcome is Outcome.CRASHED
        if run.origin.experiment == "suite":  # Its table counts failures, but gives no causes.
            is_news = not each.is_finished
        if details or (first and is_news):
            size = f"At {len(run.problem):,} items and a budget of {run.problem.budget:,}, "
            line = f"{size * with_sizes}{run.solver} {first}"
            found.setdefault((run.solver, run.outcome, run.within_budget), (line, details))
    return list(found.values())


def remarks_html(runs: Sequence[Run]) -> str:
    return "".join(
        markup.folded(
            line,
            markup.code(details),
            is_open="Traceback (" in details and " needs more than its RAM" not in line,
        )
        if details
        else markup.paragraph(line)
        for line, details in remarks(runs)
    )


def as_text(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table in aligned columns, for a terminal."""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
