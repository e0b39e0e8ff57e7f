import pytest


@pytest.fixture
def traces(monkeypatch):
    from knaplab.pytorch.guard import replanning

    calls, trace = [], replanning.planner_for
    monkeypatch.setattr(
        replanning, "planner_for", lambda *args: calls.append(args[2]) or trace(*args)
    )
    return calls
