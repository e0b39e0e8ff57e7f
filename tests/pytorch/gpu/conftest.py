import importlib.util
import re

import pytest

from tests.pytorch.gpu import report


@pytest.fixture
def card(request):
    """The stand-in GPU: an H100, or the card that an indirect parameter names."""
    pytest.importorskip("torch")
    from tests.pytorch.gpu.stand_in import standing_in

    with standing_in(getattr(request, "param", "H100")) as card:
        yield card


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        from tests.pytorch.gpu.devices import NAMES

        metafunc.parametrize("gpu", NAMES, indirect=True)


@pytest.fixture
def gpu(request):
    """The real GPU, or else each stand-in in turn."""
    from tests.pytorch.gpu.devices import opened

    with opened(request.param) as gpu:
        yield gpu


@pytest.fixture
def figures(request):
    """A dict for this test's row of the table. Fill it first, so that a failure has a row."""
    request.node.user_properties.append(("figures", found := {}))
    return found


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") != "gpu" or not importlib.util.find_spec("torch"):
        return
    reports = [
        (each, outcome)
        for outcome in ("passed", "failed", "error", "skipped")
        for each in terminalreporter.stats.get(outcome, ())
    ]
    reports.sort(key=lambda pair: getattr(pair[0], "start", 0))
    terminalreporter.section("for a report")
    for line in report.lines([_result(*pair) for pair in reports]):
        terminalreporter.line(line)


def _result(test, outcome):
    function, _, case = test.nodeid.rpartition("::")[2].removesuffix("]").partition("[")
    name = f"{function.removeprefix('test_').replace('_', ' ')} ({re.sub('-(?!2)', ', ', case)})"
    if outcome == "skipped":
        outcome += ": " + test.longrepr[2].removeprefix("Skipped: ").partition(":")[0]
    figures = dict(getattr(test, "user_properties", ())).get("figures", {})
    return name.removesuffix(" ()"), outcome, figures
