"""Real servers and a real browser. Set KNAPLAB_SCREENSHOTS to a folder to keep pictures."""

import contextlib
import os
import shutil

import pytest

from tests.ui.browser.driving import PATIENCE, Dashboard, Server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = [os.environ.get("KNAPLAB_BROWSER", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("browser tests need Chromium: put it on PATH, or name it in KNAPLAB_BROWSER")
    playwright.expect.set_options(timeout=PATIENCE * 1000)
    return playwright, path


@pytest.fixture(scope="session")
def voila(browser, tmp_path_factory):
    with Server([], tmp_path_factory.mktemp("voila")) as server:
        yield server


@pytest.fixture
def context(browser):
    # Not kept for the session: Playwright's event loop would be in other tests' way.
    playwright, path = browser
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=path, args=QUIET)
        context = chromium.new_context(viewport={"width": 1280, "height": 900})
        context.set_default_timeout(PATIENCE * 1000)
        yield context
        for page in context.pages:
            with contextlib.suppress(playwright.Error):  # It may be closing already.
                page.goto("about:blank")  # Leaving politely ends its kernel at once.
        chromium.close()


@pytest.fixture
def dashboard(voila, context):
    """The dashboard in a new tab. The test fails if the page raised or showed a bug."""
    board = Dashboard(context.new_page()).open(voila.address)
    yield board
    assert board.errors == []
    assert "Something went wrong" not in board.page.content()
