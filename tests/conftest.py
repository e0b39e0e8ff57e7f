import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import needs_compiler

SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=150, **SETTINGS)
settings.register_profile("long", max_examples=5000, **SETTINGS)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_warm_process_is_left():
    """The panels keep one between races, which a later test would count among its own workers."""
    yield
    if panels := sys.modules.get("knaplab.ui.shared.panel_state"):
        panels._warm_process.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_skips_in_ci((yield))


def _fail_skips_in_ci(report):
    """CI installs everything, so a skip there means that something went missing."""
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(cause in reason for cause in ("KNAPLAB_BENCHMARKS", "Hub cannot")):
            report.outcome, report.longrepr = "failed", f"Not allowed in CI: {reason}"
    return report


def pytest_collection_modifyitems(items):
    """A notebook's cell says on standard error when it is the first to compile a solver.

    A notebook that uses PyTorch's compiler is skipped without it.
    """
    for notebook in {item.parent for item in items if item.path.suffix == ".ipynb"}:
        notebook.skip_compare += ("stderr",)
        if "import knaplab.pytorch" in (text := notebook.path.read_text("utf-8")) and re.search(
            r"kt\.(capture|compile)", text
        ):
            notebook.add_marker(needs_compiler)
