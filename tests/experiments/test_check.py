import os
import time
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import knaplab
from knaplab import InvalidProblem, check, compat
from knaplab.cli import main
from knaplab.experiments.check_cases import KINDS, LARGE_KINDS, cases
from tests.support import brute_force


def exhaustive(number=lambda n: Fraction(str(n)), fits=lambda used, budget: used <= budget):
    """Right, unless it is given a wrong part."""

    def solver(problem):
        plans = [(0, 0, ())]
        for item, pair in enumerate(
            zip(problem.memory.tolist(), problem.runtime.tolist(), strict=True)
        ):
            size, cost = map(number, pair)
            plans += [(m + size, r + cost, (*saved, item)) for m, r, saved in plans]
        budget = number(problem.budget)
        fitting = (plan for plan in plans if not plan[2] or fits(plan[0], budget))
        return max(fitting, key=lambda plan: plan[1])[2]

    return solver


RIGHT = exhaustive()


def by_ratio(problem):
    return knaplab.solve(problem, "greedy").saved


def drops_twins(problem):
    pairs = list(zip(problem.memory, problem.runtime, strict=True))
    return [item for item in RIGHT(problem) if pairs.index(pairs[item]) == item]


PLANTED = {
    "strict": (exhaustive(fits=lambda used, budget: used < budget), "short", 1),
    "one over": (exhaustive(fits=lambda used, budget: used <= budget + 1), "over budget", 1),
    "tolerance": (
        exhaustive(fits=lambda used, budget: used <= budget + Fraction(1, 10**8)),
        "over budget",
        1,
    ),
    "floats": (exhaustive(number=lambda n: n), "short", 3),
    "float32": (exhaustive(number=np.float32), "short|over budget", 3),
    "int32": (exhaustive(number=lambda n: np.array(n).astype(np.int32)), "short|over budget", 3),
    "twins": (drops_twins, "short", 2),
    "no size": (
        lambda p: ([1 / n for n in p.memory.tolist()], RIGHT(p))[1],
        "ZeroDivisionError",
        1,
    ),
    "no items": (lambda p: [p.memory.max(), RIGHT(p)][1], "ValueError", 0),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_found_shrunk_and_reproduced(name):
    solver, cause, most_items = PLANTED[name]
    report = check(solver)
    assert not report
    assert any(words in report.reason for words in cause.split("|"))
    assert len(report.counterexample) <= most_items
    assert report.best.runtime_saved == float(brute_force(report.counterexample))
    names = {"solver": RIGHT}  # Another function that has its name must not be taken for it.
    with pytest.raises((AssertionError, ValueError, ZeroDivisionError)):
        exec(report.code, names)
    assert names["problem"] == report.counterexample


LESSON = """
import knaplab

def table(items, budget):
    return [] if BROKEN else list(range(len(items)))

def checked(solver):
    def numbered(problem):
        return solver(problem.memory, problem.budget)
    return knaplab.check(numbered)

def solution(problem):
    return []

def variant(count):
    return lambda problem: range(count)

BROKEN, mine = True, variant(0)
"""


@pytest.mark.parametrize(
    "call", ["checked(table)", "knaplab.check(solution)", "knaplab.check(mine)"]
)
def test_the_code_runs_in_the_notebook_and_leaves_its_names_alone(call, tmp_path):
    (cell := tmp_path / "cell.py").write_text(LESSON)
    exec(compile(LESSON, cell, "exec"), notebook := {"__name__": "__main__"})
    report, table = eval(call, notebook), notebook["table"]
    with pytest.raises(AssertionError):
        exec(report.code, notebook)
    assert notebook["table"] is table
    if "mine" in call:  # It is only named, so the same code then shows a fix.
        exec(report.code, notebook | {"mine": RIGHT})
    else:
        with pytest.raises(AssertionError):
            exec(report.code, {})


@pytest.mark.parametrize(
    "solver",
    ["dp", "hirschberg", "ilp", "core", RIGHT, compat.dp_knapsack_sliding_hirschberg],
    ids=lambda solver: getattr(solver, "__name__", solver),
)
@pytest.mark.slow
def test_exact_solvers_pass(solver):
    report = check(solver)
    assert (report.passed, report.counterexample, report.reason) == (True, None, "")
    assert f"all {report.tried} problems" in str(report)


def test_a_right_solver_in_pytorchs_form_is_not_blamed_for_its_floats():
    def theirs(memory, runtime, max_memory):
        plans = [(0.0, 0, [])]
        for item, (size, cost) in enumerate(zip(memory, runtime, strict=True)):
            plans += [(m + size, r + Fraction(cost), [*saved, item]) for m, r, saved in plans]
        return 0, max((p for p in plans if p[0] <= max_memory), key=lambda p: p[1])[2], []

    assert check(theirs).passed


def test_it_finds_the_cell_too_many_in_pytorchs_hirschberg():
    pytest.importorskip("torch")
    from torch._functorch._activation_checkpointing import knapsack

    report = check(knapsack.dp_knapsack_sliding_hirschberg)
    assert "over budget" in report.reason
    assert 2 <= len(report.counterexample) <= 4
    # PyTorch's table gets the same numbers right, so no rounding of ours is to blame.
    assert knaplab.solve(report.counterexample, knapsack.dp_knapsack).status == "optimal"
    with pytest.raises(knaplab.InvalidPlan, match="over budget"):
        exec(report.code, {})


def test_a_gap_allows_a_heuristic_but_never_overspending():
    assert check(by_ratio, gap="50%", skip="real").passed
    report = check(by_ratio, gap=0.1)
    assert report.run.runtime_saved < 0.9 * report.best.runtime_saved
    assert "over budget" in check(PLANTED["one over"][0], gap=1).reason


def test_kinds_can_be_skipped():
    report = check(PLANTED["floats"][0], skip=["decimals", "tiny", *LARGE_KINDS])
    assert "Skipped: decimals, tiny, large" in str(report)
    for options in ({"skip": ["vast"]}, {"skip": KINDS}, {"gap": 5}, {"gap": "some"}):
        with pytest.raises(InvalidProblem, match=next(iter(options))):
            check(RIGHT, **options)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda: time.sleep(600), "time limit"), (lambda: os._exit(3), "exited with status 3")],
)
def test_a_hang_or_a_crash_is_a_failure_like_any_other(fault, cause):
    report = check(lambda p: fault() if len(p) == 2 else RIGHT(p), time_limit=0.5)
    assert cause in report.reason
    assert len(report.counterexample) == 2
    assert "time_limit=0.5" in report.code


def test_a_stale_cache_is_found():
    memo = {}

    def remembers(problem):
        return memo.setdefault((len(problem), problem.budget), RIGHT(problem))

    report = check(remembers)
    assert "keeps something between calls" in report.reason
    with pytest.raises(AssertionError):
        exec(report.code, {})


def test_a_hang_on_three_items_is_not_blamed_on_fewer():
    report = check(lambda p: time.sleep(600) if len(p) > 2 else RIGHT(p), time_limit=0.5)
    assert len(report.counterexample) == 3


def test_a_mask_of_zeros_and_ones_passes():
    assert check(lambda p: np.isin(range(len(p)), RIGHT(p)).astype(int), skip="huge,tiny")


def test_the_report_shows_both_plans_and_text_stays_text():
    def mine(problem):
        print("<script>")
        return range(len(problem))

    report = check(mine)
    assert str(report).splitlines()[0].startswith("Failed: mine went over budget")
    for text in (str(report), report._repr_html_()):
        assert all(words in text for words in ("Plan of mine", "Best plan", "knaplab.solve("))
    assert "<script>" not in report._repr_html_()


def test_a_seed_fixes_the_problems():
    first, again, other = (list(cases(seed, KINDS)) for seed in (0, 0, 1))
    assert first == again != other
    sizes = {(kind, len(problem)) for kind, problem in first}
    assert sizes >= {("empty", 0), *product(set(KINDS) - {"empty", *LARGE_KINDS}, (1, 2, 3))}


def test_the_command_exits_with_0_1_or_2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("x = 1\n1 / 0\n")
    (tmp_path / "theirs.py").write_text(
        "import knaplab\nprint('loaded')\ndef quick(p): return knaplab.solve(p, 'greedy')\n"
    )
    assert main(["check", "theirs.py:quick", "--gap", "50%", "--skip", "huge"]) == 0
    assert capsys.readouterr().out.startswith("Passed: quick")
    assert main(["check", "theirs.py:quick"]) == 1
    with pytest.raises(AssertionError):
        exec(capsys.readouterr().out.partition("To reproduce it:")[2], {})
    for target, cause in {
        "theirs.py:slow": "has no function 'slow'",
        "missing.py:f": "There is no file",
        "broken.py:f": "ZeroDivisionError on line 2",
        "theirs:quick": "is not FILE.py:FUNCTION",
    }.items():
        assert main(["check", target]) == main(["--solver", target]) == 2
        assert capsys.readouterr().err.count(cause) == 2
    knaplab.write(knaplab.Problem([4, 2], [1, 5], 5), "p.json")
    assert main(["solve", "p.json", "--solver", "theirs.py:quick", "--json"]) == 0
    assert capsys.readouterr().out.startswith('{"solver": "quick", "status": "optimal"')


def test_skipping_zeros_leaves_out_the_real_problems_that_have_some():
    assert any(0 in problem.runtime for problem in knaplab.suite())
    assert not any(0 in problem.runtime for _, problem in cases(0, ["real"]))


def all_but(*kinds):
    return [kind for kind in KINDS if kind not in kinds]


@pytest.mark.parametrize("kind", ["large", "real"])
def test_a_fault_that_needs_many_items_is_found_and_shrunk(kind):
    def first_twenty(problem):
        return knaplab.solve(
            knaplab.Problem(problem.memory[:20], problem.runtime[:20], problem.budget)
        ).saved

    report = knaplab.check(first_twenty, skip=all_but(kind, "huge"))
    assert (report.kind, len(report.counterexample)) == (kind, 21)
    assert report.run.runtime_saved < knaplab.solve(report.counterexample).runtime_saved


def test_a_solver_that_is_only_too_slow_for_many_items_is_told_so():
    def slow(problem):
        time.sleep(60 * (len(problem) > 12))
        return []

    report = knaplab.check(slow, skip=all_but("empty", "large"), time_limit=1)
    assert report.passed and list(report.too_large) == ["large"]
    assert "too slow" in repr(report) and "on 100 items" in repr(report)
