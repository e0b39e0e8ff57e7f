import logging
import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def no_structured_trace():
    """pytest listens to loggers that do not propagate, and a listener turns PyTorch's trace on."""
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture
def fresh_accelerator(tmp_path, monkeypatch):
    """accelerate keeps its precision in globals and in the environment. TRL would phone home."""
    state = pytest.importorskip("accelerate.state")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    yield
    state.AcceleratorState._reset_state(True)
    state.GradientState._reset_state()
    if bitsandbytes := sys.modules.get("bitsandbytes"):
        bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture
def traces(monkeypatch):
    from knaplab.pytorch.guard import replanning

    calls, trace = [], replanning.StepPlanner
    monkeypatch.setattr(
        replanning, "StepPlanner", lambda *args: calls.append(args[2]) or trace(*args)
    )
    return calls
