import pytest


@pytest.fixture(autouse=True)
def fresh_accelerator(tmp_path, monkeypatch):
    """accelerate keeps its precision in globals and in the environment."""
    state = pytest.importorskip("accelerate.state")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    state.AcceleratorState._reset_state(True)
    state.GradientState._reset_state()
    pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance().initialize()
