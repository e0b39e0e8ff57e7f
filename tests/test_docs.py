"""Snippets run as they are printed. Those that need torch are run by tests/pytorch."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        *(
            f"docs/{page}.md"
            for page in ("api", "own-solver", "experiments", "file-formats", "fit")
        ),
    ],
)
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats = (ROOT / "docs/file-formats.md").read_text("utf-8")
    Path("ops.csv").write_text(re.search(r"```\n(Name;.*?)```", formats, re.S)[1])
    snippets = [block for block in blocks(ROOT / name, "python") if "import torch" not in block]
    assert snippets
    exec("\n".join(snippets), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_pictures_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_has_the_order_that_is_enforced():
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    layout = (ROOT / "docs/architecture.md").read_text("utf-8").partition("\n## ")[0]
    parts = " ".join(re.findall(r"^\| (`.*?) \|", layout, re.M))
    assert re.findall(r"`(\w+)/?`", parts) == contract["layers"][::-1]
