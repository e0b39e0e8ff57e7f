"""Planning for the peak, on real training steps, beside PyTorch's budgets and checkpointing."""

import time
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import knaplab.pytorch as kt
from knaplab.bench import Report, counting, timed, times
from knaplab.peak import Step, search, simulate
from knaplab.peak.graph.saved_set import PeakPlan
from knaplab.peak.graph.searching import Search, undominated
from knaplab.pytorch.building import RECIPES, SMALL_RECIPES, Recipe
from knaplab.pytorch.compiler.capturing import capture_step
from knaplab.pytorch.compiler.trials import Trial, Trials
from knaplab.pytorch.compiler.within_peak import RESERVE
from knaplab.units import format_seconds, format_size

_INDUCTOR_LIMITS = {"small-llama": (21_000_000, 32_000_000), "small-vit": (17_000_000, 28_000_000)}
_TIGHT_PEAKS, _ROUNDS = 3, 9


class _MeasuredStep(NamedTuple):
    """A real run. Only ours has a limit and a plan."""

    step: Step
    planner: str
    trial: Trial
    limit: int = 0
    plan: PeakPlan | None = None

    @property
    def error(self) -> float:
        """How far the simulated peak is from the measured one."""
        return self.plan.peak / self.trial.peak - 1 if self.plan else 0.0


class _HeadToHead(NamedTuple):
    """Our plan at the peak of each stock plan that no other stock plan beats, lowest first."""

    title: str
    pricing: str
    pairs: list[tuple[PeakPlan, PeakPlan]]

    @property
    def gains(self) -> list[float]:
        return [1 - ours.flops / stock.flops for stock, ours in self.pairs if stock.flops]

    @property
    def losses(self) -> int:
        return sum(ours.peak > stock.peak or ours.flops > stock.flops for stock, ours in self.pairs)


def peak(report: Report) -> None:
    """Four small models under ``aot_eager``, then one plan for Llama-3 8B."""
    runs: list[_MeasuredStep] = []
    comparisons = []
    for recipe in counting(SMALL_RECIPES.values(), "peak"):
        model, inputs = recipe.build()
        step = capture_step(model, (), inputs, title=recipe.title, with_ours=False)
        unadjusted = capture_step(
            model, (), inputs, title=recipe.title, fair=False, with_ours=False
        )
        runs += _real_runs(step, Trials(model, (), inputs, "aot_eager"))
        comparisons += [_compare(step, step, "fair"), _compare(step, unadjusted, "unadjusted")]
    _report_runs(report, "aot_eager", runs, tolerance=0.01)
    _report_checkpoints(report, runs)
    _report_comparisons(report, comparisons)
    _plan_a_large_model(report)


def inductor(report: Report) -> None:
    """Two limits on each of two small models under ``inductor``."""
    runs = []
    cases = [(name, limit) for name, limits in _INDUCTOR_LIMITS.items() for limit in limits]
    for name, limit in counting(cases, "inductor"):
        model, inputs = SMALL_RECIPES[name].build()
        trial, plan = Trials(model, (), inputs, "inductor").ours(limit)
        step = replace(plan.step, title=SMALL_RECIPES[name].title)
        runs.append(_MeasuredStep(step, "ours", trial, limit, plan))
    _report_runs(report, "inductor", runs, tolerance=0.1)


def planners(report: Report) -> None:
    """`kt.checkpoint` beside `kt.compile(peak=)`: their lowest peaks, and times at one limit."""
    llama = SMALL_RECIPES["small-llama"].entry
    wordy = replace(llama, title="With 8,016 words", config=llama.config | {"vocab_size": 8016})
    rows = []
    for recipe in counting([*SMALL_RECIPES.values(), Recipe(wordy)], "planners"):
        (model, batch), twin = recipe.build(), recipe.build()[0]
        inputs: dict[str, Any] = dict(batch)
        eager = partial(kt.checkpoint, model, inputs, chunks=True, accumulate=False)
        compiled = partial(kt.compile, twin, backend="aot_eager")
        eager(peak="min")
        lowest = [kt.measure_peak(step, **inputs) for step in (model, compiled(peak="min"))]
        eager(peak=(limit := max(lowest) * 11 // 10))
        steps = model, compiled(peak=limit)
        peaks = [kt.measure_peak(step, **inputs) for step in steps]
        report.check(max(peaks) <= limit, f"the peak of {recipe.title} within {limit:,} bytes")
        rounds = [[_step_seconds(step, inputs) for step in steps] for _ in range(_ROUNDS)]
        ratio = median(second / first for first, second in rounds)
        rows.append([recipe.title, *map(format_size, (*lowest, limit)), f"{ratio:.2f}"])
    head = ("Model", "checkpoint's lowest", "compile's lowest", "Limit", "Compiled step's time")
    report.table("The two planners", head, rows)


def _step_seconds(step: Any, inputs: dict[str, Any]) -> float:
    step.zero_grad()
    return timed(lambda: step(**inputs).loss.backward(), seconds=0)[0]


def _real_runs(step: Step, trials: Trials) -> list[_MeasuredStep]:
    """Eager mode, a checkpoint, stock at its lowest peak, and ours at five limits."""
    searcher = Search(step)
    plans = searcher.stock
    budget = min(plans, key=lambda budget: (plans[budget].peak, plans[budget].flops))
    checkpointed, stock = trials.checkpointed(), trials.stock(budget)
    runs = [
        _MeasuredStep(step, "eager", trials.eager()),
        _MeasuredStep(step, "checkpoint", checkpointed),
        _MeasuredStep(step, f"stock at {budget:g}", stock),
    ]
    lowest, highest = searcher.lowest().peak, searcher.fastest.peak
    peaks = {
        "ours, lowest": lowest,
        "ours at checkpoint's peak": max(checkpointed.peak, lowest),
        "ours at stock's peak": max(stock.peak, lowest),
        "ours, tight": lowest + (highest - lowest) // 8,
        "ours, loose": lowest + (highest - lowest) // 2,
    }
    for name, target in sorted(peaks.items(), key=lambda entry: entry[1]):
        trial, plan = trials.ours(target + RESERVE)
        runs.append(_MeasuredStep(step, name, trial, target + RESERVE, plan))
    return runs


def _compare(step: Step, rival: Step, pricing: str) -> _HeadToHead:
    front = undominated(simulate(rival, saved) for saved in rival.stock.values())
    # Past the first plan that recomputes no FLOPs there is nothing left to compare.
    front = front[: 1 + sum(plan.flops > 0 for plan in front)]
    searcher = Search(step)
    return _HeadToHead(step.title, pricing, [(plan, searcher.nearest(plan.peak)) for plan in front])


def _report_runs(report: Report, backend: str, runs: list[_MeasuredStep], tolerance: float) -> None:
    head = ("Model", "Plan", "Limit MB", "Measured MB", "Simulation", "Recompute", "Step time")
    rows = [
        (
            run.step.title,
            run.planner,
            f"{run.limit / 1e6:.3f}" if run.plan else "",
            f"{run.trial.peak / 1e6:.3f}",
            f"{run.error:+z.2%}" if run.plan else "",
            f"{run.trial.flops / run.step.forward_flops:.1%}",
            format_seconds(run.trial.seconds),
        )
        for run in runs
    ]
    report.table(f"Real training steps under {backend}", head, rows)
    ours = [run for run in runs if run.plan]
    for run in ours:
        what = f"{run.step.title} under {backend} at a limit of {run.limit:,} bytes"
        report.check(run.trial.peak <= run.limit, f"the peak of {what}")
        report.check(run.trial.matches_eager, f"the gradients of {what}")
    over = sum(run.trial.peak > run.limit for run in ours)
    wrong = sum(not run.trial.matches_eager for run in ours)
    worst = max(abs(run.error) for run in ours)
    report.target("Never over the limit", f"{over} of {len(ours)} over", not over)
    report.target("Loss and gradients match eager", f"{wrong} of {len(ours)} differ", not wrong)
    report.target(f"Simulated within {tolerance:.0%}", f"worst {worst:.2%}", worst <= tolerance)


def _report_checkpoints(report: Report, runs: list[_MeasuredStep]) -> None:
    def pairs(name: str) -> list[tuple[Trial, Trial]]:
        theirs, ours = ([r.trial for r in runs if r.planner == n] for n in ("checkpoint", name))
        return list(zip(theirs, ours, strict=True))

    work = max(ours.flops / theirs.flops for theirs, ours in pairs("ours at checkpoint's peak"))
    depth = max(ours.peak / theirs.peak for theirs, ours in pairs("ours, lowest"))
    report.target("No more recompute than a checkpoint", f"at most {work:.0%} of its", work <= 1)
    report.target("Lowest peak at or below a checkpoint's", f"at most {depth:.0%}", depth <= 1)


def _report_comparisons(report: Report, comparisons: list[_HeadToHead]) -> None:
    head = (
        *("Model", "Stock's attention price", "Stock's lowest peak MB", "Stock recomputes"),
        *("Ours", f"Less, at stock's {_TIGHT_PEAKS} lowest peaks", "Peaks where ours is more"),
    )
    rows = [
        (
            each.title,
            each.pricing,
            f"{each.pairs[0][0].peak / 1e6:.1f}",
            *(f"{plan.recompute:.1%}" for plan in each.pairs[0]),
            ", ".join(f"{gain:z.0%}" for gain in each.gains[:_TIGHT_PEAKS]) or "–",
            f"{each.losses} of {len(each.pairs)}",
        )
        for each in comparisons
    ]
    report.table("Recompute at equal peak, against 21 stock budgets (simulated)", head, rows)
    losses = sum(each.losses for each in comparisons)
    worst = max(0.0, *(-gain for each in comparisons for gain in each.gains))
    peaks = sum(len(each.pairs) for each in comparisons)
    figure = f"more at {losses} of {peaks} peaks, by at most {worst:.2%}"
    report.target("Never more recompute than stock", figure, not losses)
    fair = [each for each in comparisons if each.pricing == "fair" and "ResNet" not in each.title]
    for count, where in ((1, "lowest peak"), (_TIGHT_PEAKS, f"{_TIGHT_PEAKS} lowest peaks")):
        least = min(gain for each in fair for gain in each.gains[:count])
        goal = f"Transformers recompute 15% less at stock's {where}"
        report.target(goal, f"at least {least:.0%}", least >= 0.15)


def _plan_a_large_model(report: Report) -> None:
    model, inputs = RECIPES["llama3-8b"].build()
    stages: list[float] = []
    step = capture_step(
        model, (), inputs, with_ours=False, progress=lambda _: stages.append(time.perf_counter())
    )
    traced, captured = stages[1] - stages[0], time.perf_counter()
    plan = search(step, "18 GiB")
    searched, asked = time.perf_counter() - captured, captured - stages[1]
    report.table(
        "Llama-3 8B under a limit of 18 GiB",
        ("Simulated peak", "Recompute", "Tracing", "PyTorch's 21 plans", "Our search"),
        [
            (
                format_size(plan.peak),
                f"{plan.recompute:.1%}",
                *map(format_seconds, (traced, asked, searched)),
            )
        ],
    )
    for what, seconds in (("One search", searched), ("With PyTorch's plans, it", searched + asked)):
        report.target(f"{what} is quicker than tracing", times(seconds / traced), seconds < traced)
