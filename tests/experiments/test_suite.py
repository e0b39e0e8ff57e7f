"""A race on several problems, and its summary."""

from dataclasses import replace

import pytest

import knaplab
from knaplab import InvalidProblem, Problem

PROBLEMS = [Problem([4, 2, 3], [10, 7, 8], b, title=f"<i>{b}</i>") for b in (4, 5, 8, 9)]


def first_two(problem):
    if problem.budget == 9:
        raise KeyError("nine")
    return [0, 1]


@pytest.fixture(scope="module")
def results():
    return knaplab.race(PROBLEMS, [first_two, "core"])


def test_the_suite_has_each_model_at_the_budgets_that_reach_the_knapsack():
    for name in knaplab.example_names():
        model = knaplab.example(name)
        shares = [p.budget / p.full_memory for p in knaplab.suite() if p.title == model.title]
        assert shares == pytest.approx([0.05 * n for n in range(1, len(shares) + 1)])
        assert shares[-1] <= model.knapsack_used_up_to < shares[-1] + 0.05


def test_the_bundled_models_have_a_gpus_attention():
    llama = knaplab.example("llama3-8b")
    attention = {item for item, op in enumerate(llama.ops) if "attention" in op}
    assert len(attention) == 32 and attention <= set(knaplab.solve(llama).saved)
    assert knaplab.example("gpt2").full_memory == pytest.approx(7.0e9, rel=0.01)
    assert not any(problem.warning for problem in knaplab.suite())


def test_the_summary_counts_each_fault_once(results):
    summary = results.summary()
    assert list(summary.index) == ["first_two", "core"]
    faults = ["runs", "failed", "over_budget", "worst_excess", "short", "worst_gap"]
    assert summary.loc["first_two", faults].tolist() == [4, 1, 2, 0.5, 1, pytest.approx(1 / 18)]
    assert summary.loc["core", faults].tolist() == [4, 0, 0, 0, 0, 0]
    seconds = sorted(run.seconds for run in results[0:6:2])
    assert summary.median_seconds["first_two"] == seconds[1]


def test_it_prints_and_plots_as_its_summary(results):
    assert "2 (50%)" in repr(results).splitlines()[2] and "KeyError" in repr(results)
    mine, _ = results.plot().data
    assert mine.x == pytest.approx((4 / 9, 5 / 9, 8 / 9))
    assert mine.y == pytest.approx((17 / 10, 17 / 15, 17 / 18))
    assert [symbol.startswith("x") for symbol in mine.marker.symbol] == [True, True, False]
    assert "<i>" not in "".join(mine.hovertext)


def test_its_report_and_its_file_are_one_experiment(results, tmp_path):
    knaplab.write(results, report := tmp_path / "report.html")
    page = report.read_text().partition("<script>")[0]
    assert page.count("<section ") == 1 and "<i>" not in page
    assert page.index("Over budget (worst)") < page.index("Quality against budget")
    knaplab.write(results, tmp_path / "runs.json")
    assert repr(knaplab.read_runs(tmp_path / "runs.json")) == repr(results)


def test_every_run_is_made_and_a_failure_has_its_cause():
    problems = [knaplab.generate("uncorrelated", 100, cells) for cells in (10**7, 10**8)]
    results = knaplab.race(problems, "dp", ram_cap="20 MB")
    assert results.summary().failed["dp"] == 2 and "RAM cap of 20 MB" in repr(results)


def test_two_machines_stay_apart_in_a_summary(results):
    elsewhere = [replace(r, origin=replace(r.origin, machine={"cores": "9"})) for r in results]
    assert list((results + elsewhere).summary().index)[1::2] == ["core [1]", "core [2]"]


def test_its_code_repeats_it():
    problems = [knaplab.example("vit-base"), PROBLEMS[0], PROBLEMS[0]]
    first = knaplab.race(problems, "hirschberg")
    assert "on 3 problems" in repr(first) and [run.cells for run in first] == [3000, None, None]
    exec(first.code(), names := {})
    assert [(r.problem, r.cells) for r in names["results"]] == [(r.problem, r.cells) for r in first]
    assert "knaplab.suite()" in knaplab.race(knaplab.suite(), "greedy").code()


@pytest.mark.parametrize(
    ("problems", "cause"), [([], "is empty"), ([PROBLEMS[0], "gpt2"], "is a str.*example")]
)
def test_a_bad_list_is_refused(problems, cause):
    with pytest.raises(InvalidProblem, match=cause):
        knaplab.race(problems, "core")
