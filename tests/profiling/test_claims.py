from knaplab import Problem
from knaplab.profiling import claims
from knaplab.run import Outcome, Run

PROBLEM = Problem([1], [1], 1)


def run(seconds=1.0, outcome=Outcome.DONE):
    return Run(PROBLEM, "dp", outcome, seconds, message="ended early")


def test_verdicts_follow_the_runs():
    def faster(quick):
        return claims._faster("claim", "here", quick, run(1.0), 0.3)

    assert [faster(run(seconds)).holds for seconds in (0.6, 0.9, 2)] == [True, False, False]
    assert "100% more time" in faster(run(2)).evidence
    assert faster(run(0.1, Outcome.TIMED_OUT)).holds is None
    tables = [run(outcome=end) for end in (Outcome.OUT_OF_MEMORY, Outcome.DONE, Outcome.CRASHED)]
    assert [claims._more_items("here", t, run()).holds for t in tables] == [True, False, None]


def test_the_claims_are_measured(monkeypatch):
    monkeypatch.setattr(claims.stock, "has_torch", lambda: False)
    findings = list(claims.check_claims())
    assert len(findings) == claims.finding_count()

    def verdicts(claim):
        return [finding.holds for finding in findings if finding.claim == claims.CLAIMS[claim]]

    # On the large grid and then on PyTorch's. Which solver is faster is not for a test to say.
    assert verdicts(0) == [True, False]
    assert verdicts(2) == [True, False]
