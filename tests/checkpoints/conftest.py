import logging

import pytest


@pytest.fixture(autouse=True, scope="session")
def no_structured_trace():
    """pytest listens to loggers that do not propagate, and a listener turns PyTorch's trace on."""
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture
def traces(monkeypatch):
    from knaplab.pytorch.checkpoints import plans

    calls, trace = [], plans.splitting_of
    monkeypatch.setattr(plans, "splitting_of", lambda *args: calls.append(args[2]) or trace(*args))
    return calls
