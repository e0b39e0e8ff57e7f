"""The bundled models at ten budgets each: speed, and an audit of everyone's plans.

The grid solvers beside PyTorch's, each measured in a worker process on one thread.
"""

from functools import partial
from statistics import median

from knaplab.bench import Report, counting, timed, times
from knaplab.errors import INSTALL_TORCH
from knaplab.experiments.run import Best, Judgement, Outcome, Run, median_run
from knaplab.experiments.supervisor import Supervisor
from knaplab.formats.examples import example, example_names, generate
from knaplab.problem import Problem, Status
from knaplab.solvers.functions import FunctionCall, loaded
from knaplab.solvers.registry import SOLVERS, TABLE, TORCH_SOLVERS, available_solvers, has_torch
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.integers import Mask
from knaplab.solving import frontier, solve
from knaplab.units import format_seconds, format_share, format_size

_NOTICEABLE_FLOPS = 1000


def _at_ten_budgets(name: str) -> list[Problem]:
    """The items are PyTorch's own: without the dropout masks, of no runtime, that capture adds."""
    model = example(name)
    offered = model.runtime > 0
    problem = Problem(
        model.memory[offered],
        model.runtime[offered],
        0,
        full_memory=model.full_memory,
        knapsack_used_up_to=model.knapsack_used_up_to,
    )
    return [problem.with_budget(f"{percent}%") for percent in range(5, 55, 5)]


def saved_by_core(problem: Problem) -> tuple[int, ...]:
    """The whole call, to the list of saved items."""
    return solve(problem).saved


def _pytorchs(problem: Problem, solver: str) -> FunctionCall:
    return FunctionCall(
        loaded(TABLE[solver].function), True, problem, needs.cells_in_compile(problem)
    )


def models(report: Report) -> None:
    if not has_torch():
        report.skip("the real models", INSTALL_TORCH)
        return
    frontier(example("gpt2"))  # Loading the kernels belongs to the suite "startup".
    rows, ratios, curves = [], {}, []
    for name in counting(example_names(), "models"):
        curve_seconds, curve = timed(partial(frontier, example(name)), 0.3)
        ours, theirs = [], []
        for problem in _at_ten_budgets(name):
            solution = solve(problem)
            agree = solution.runtime_saved == curve.at(problem.budget).runtime_saved
            report.check(agree and solution.status is Status.OPTIMAL, f"core on {problem}")
            ours.append(timed(partial(saved_by_core, problem), 0.03)[0])
            theirs.append(timed(_pytorchs(problem, "torch-dp"), 0.06)[0])
        ratios[name] = [slow / quick for slow, quick in zip(theirs, ours, strict=True)]
        curves.append(sum(theirs) / curve_seconds)
        medians = (format_seconds(median(seconds)) for seconds in (ours, theirs))
        whole = f"{format_seconds(curve_seconds)}, {len(curve):,} points"
        rows.append([name, len(problem), *medians, times(median(ratios[name])), whole])
    head = ("Model", "Items", "core", "PyTorch's dp", "Faster by", "frontier")
    report.table("Real models: the median of ten budgets, 5% to 50%", head, rows)
    overall = median(ratio for own in ratios.values() for ratio in own)
    llama = median(ratios["llama3-8b"])
    whisper = median(ratios["whisper-small"])
    report.target("Median 100× faster than PyTorch's dp", times(overall), overall >= 100)
    report.target("Whisper 20× faster", times(whisper), whisper >= 20)
    report.target("Llama-3 8B 20× faster", times(llama), llama >= 20)
    figure = f"at least {times(min(curves))}"
    report.target("Each frontier faster than ten calls of PyTorch's dp", figure, min(curves) > 1)


def audit(report: Report) -> None:
    problems = [
        problem
        for name in example_names()
        for problem in _at_ten_budgets(name)
        if problem.budget <= (problem.knapsack_used_up_to or 1) * (problem.full_memory or 0)
    ]
    rows = []
    solvers = [solver for solver in available_solvers() if solver != "dp"]  # As hirschberg.
    for solver in counting(solvers, "audit"):
        over, short = [], []
        for problem in problems:
            memory, runtime = integers.totals(problem, _plan(problem, solver))
            best = solve(problem).runtime_saved
            if memory > problem.budget:
                over.append(memory / problem.budget - 1)
            else:
                report.check(runtime <= best, f"{solver} beats core on {problem}")
            if runtime < best - _NOTICEABLE_FLOPS:
                short.append(1 - runtime / best)
        report.check(not over or solver in TORCH_SOLVERS, f"{solver} is over budget")
        rows.append(
            [solver, *(f"{len(s)} ({format_share(max(s))})" if s else 0 for s in (over, short))]
        )
    head = ("Solver", "Over budget (worst)", f"Over {_NOTICEABLE_FLOPS:,} FLOPs short (worst)")
    title = f"{len(example_names())} models at the {len(problems)} budgets that reach the knapsack"
    report.table(title, head, rows)


def _plan(problem: Problem, solver: str) -> Mask:
    """Grid solvers get the grid that torch.compile would give them."""
    cells = needs.cells_in_compile(problem)
    if solver in TORCH_SOLVERS:
        call = _pytorchs(problem, solver)
        return call.plan_in(call())
    return solve(problem, solver, cells=cells, time_limit=5).is_saved


_SMALL, _LARGE, _CAP = 5000, 3_800_000, 640 * 10**6


def _median_run(supervisor: Supervisor, problem: Problem, solver: str, control: Control) -> Run:
    runs = [supervisor.measure(problem, solver, control)]
    while len(runs) < 5 and sum(run.seconds for run in runs) < 2:
        runs.append(supervisor.measure(problem, solver, control))
    return median_run(runs)


def _describe(report: Report, run: Run) -> str:
    best = solve(run.problem).runtime_saved
    verdict = str(Judgement(run, Best(best, True)))
    if run.outcome is not Outcome.DONE:
        verdict = run.outcome.words
    elif run.solver in SOLVERS and run.solver != "greedy":
        report.check(verdict == "optimal", f"{run.solver} on {run.problem}")
    return f"{format_seconds(run.seconds)}, {format_size(run.peak_bytes)}, {verdict}"


def grid(report: Report) -> None:
    solvers = available_solvers()
    runs = {}
    with Supervisor() as supervisor:
        for solver, cells in counting(((s, c) for s in solvers for c in (_SMALL, _LARGE)), "grid"):
            problem = generate("uncorrelated", 2000, cells)
            control = Control(ram_cap=_CAP, cells=cells)
            runs[solver, cells] = _median_run(supervisor, problem, solver, control)
        threaded = _median_run(supervisor, problem, "hirschberg", Control(threads=2))
    rows = [[s, *(_describe(report, runs[s, c]) for c in (_SMALL, _LARGE))] for s in solvers]
    rows.insert(2, ["hirschberg, 2 threads", "", _describe(report, threaded)])
    head = ("Solver", f"{_SMALL:,} cells", f"{_LARGE:,} cells")
    report.table("2,000 uncorrelated items under a 640 MB cap: time, peak RAM, plan", head, rows)

    per_cell = runs["hirschberg", _LARGE].peak_bytes / _LARGE
    report.target("hirschberg in at most 17 bytes a cell", f"{per_cell:.1f}", per_cell <= 17)
    if not has_torch():
        report.skip("the ratios to PyTorch", INSTALL_TORCH)
        return
    for solver, cells, wanted in (
        ("hirschberg", _SMALL, 120),
        ("hirschberg", _LARGE, 5),
        ("dp", _SMALL, 3),
    ):
        ratio = runs[f"torch-{solver}", cells].seconds / runs[solver, cells].seconds
        target = f"{solver} at {cells:,} cells, {wanted}× faster than PyTorch's"
        report.target(target, times(ratio), ratio >= wanted)
    ratio = runs["torch-hirschberg", _LARGE].peak_bytes / runs["hirschberg", _LARGE].peak_bytes
    report.target("hirschberg in less memory than PyTorch's", f"{times(ratio)} less", ratio > 1)


def published(report: Report) -> None:
    """The experiment reported for PyTorch's Hirschberg solver, at its full size."""
    problem = generate("uncorrelated", 2000, 380_000_000)
    with Supervisor() as supervisor:
        rows = [
            [solver, _describe(report, supervisor.measure(problem, solver, Control()))]
            for solver in counting(("hirschberg", "ilp", "core"), "published")
        ]
    report.table("2,000 items at 380,000,000 cells", ("Solver", "Time, peak RAM, plan"), rows)
