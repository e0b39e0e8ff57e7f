from itertools import cycle

import pytest

from knaplab import Problem, read_runs, write
from knaplab.experiments import claims
from knaplab.experiments.run import Outcome, Run

PROBLEM = Problem([1], [1], 1)


def run(seconds=1.0, outcome=Outcome.DONE):
    return Run(PROBLEM, "dp", outcome, seconds, message="ended early")


def test_verdicts_follow_the_runs():
    def faster(*quick):
        return claims._faster("claim", "here", cycle(quick).__next__, run, 0.3)

    assert [faster(run(seconds)).holds for seconds in (0.6, 0.9, 2)] == [True, False, False]
    assert "100% more time" in faster(run(2)).evidence
    assert faster(run(0.1, Outcome.TIMED_OUT)).holds is None
    close = faster(run(0.6), run(0.8))
    assert (close.holds, len(close.runs)) == (None, 10)
    assert "Too close to call" in close.evidence
    tables = [run(outcome=end) for end in (Outcome.OUT_OF_MEMORY, Outcome.DONE, Outcome.CRASHED)]
    assert [claims._more_items("here", t, run()).holds for t in tables] == [True, False, None]


def test_a_plan_over_budget_earns_no_claim():
    over = Run(PROBLEM, "torch-hirschberg", Outcome.DONE, 0.1, memory=2, runtime_saved=2)
    many = claims._more_items("here", run(outcome=Outcome.OUT_OF_MEMORY), over)
    quick = claims._faster("claim", "here", lambda: over, run, 0.3)
    assert (many.holds, quick.holds) == (False, False)
    assert "over budget by 100%" in many.evidence
    assert "over budget by 100%" in quick.evidence


def test_a_run_that_did_not_finish_took_at_least_its_time():
    def holds(quick, slow):
        return claims._faster("claim", "here", lambda: quick, lambda: slow, 0).holds

    late, failed = run(30, Outcome.TIMED_OUT), run(0.1, Outcome.OUT_OF_MEMORY)
    assert [holds(run(), late), holds(late, run())] == [True, False]
    assert [holds(late, late), holds(run(), failed), holds(run(29), late)] == [None] * 3


def verdicts(findings, claim):
    """On the large grid and then on PyTorch's. Which solver is faster is not for a test to say."""
    return [finding.holds for finding in findings if claim in finding.claim]


@pytest.mark.slow
def test_the_claims_are_measured(monkeypatch):
    monkeypatch.setattr(claims, "has_torch", lambda: False)
    findings = list(claims.check_claims())
    assert len(findings) == claims.finding_count()
    assert verdicts(findings, "20 times the items") == [True, True]
    assert verdicts(findings, "exact") == [True, False]


@pytest.mark.slow
@pytest.mark.long
def test_the_claims_are_measured_for_pytorchs_solvers_too(tmp_path):
    pytest.importorskip("torch")
    findings = list(claims.check_claims())
    write(dict.fromkeys(run for each in findings for run in each.runs), tmp_path / "runs.json")
    assert claims.findings_in(read_runs(tmp_path / "runs.json")) == findings
    theirs = [each for each in findings if each.setting.startswith("PyTorch's")]
    assert len(theirs) == claims.finding_count() // 2
    finished = {run.solver for each in theirs for run in each.runs if run.outcome is Outcome.DONE}
    assert finished == {"torch-dp", "torch-hirschberg", "torch-ilp", "core"}
    assert verdicts(theirs, "exact")[1] is False
