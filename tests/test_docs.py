"""Snippets run as they are printed. Those that need torch are run by tests/pytorch."""

import re
import tomllib
from itertools import chain
from pathlib import Path

import pytest

import knaplab
from tests.support import broken_links

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        *(f"docs/lab/{page}.md" for page in ("api", "own-solver", "experiments", "file-formats")),
        "docs/planner/fit.md",
    ],
)
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats = (ROOT / "docs/lab/file-formats.md").read_text("utf-8")
    Path("ops.csv").write_text(re.search(r"```\n(Name;.*?)```", formats, re.S)[1])
    snippets = [block for block in blocks(ROOT / name, "python") if "import torch" not in block]
    assert snippets
    exec("\n".join(snippets), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_pictures_exist(page):
    assert broken_links(page) == []


def test_the_architecture_has_the_order_that_is_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    layout = (ROOT / "docs/architecture.md").read_text("utf-8").partition("\n## ")[0]
    parts = [re.findall(r"\w+", row) for row in re.findall(r"^\| (`.*?) \|", layout, re.M)]
    enforced = [re.findall(r"\w+", layer) for layer in reversed(layers) if layer != "__main__"]
    assert list(chain(*parts)) == list(chain(*enforced))


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([a-z_/]+(?:/|\.py|\.js|\.txt|\.json))`", text)
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "knaplab" / p).exists())]
    assert missing == []


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "docs/changelog.md").read_text("utf-8"), re.M)
    assert versions[0] == knaplab.__version__
