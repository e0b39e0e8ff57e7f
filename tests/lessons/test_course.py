"""The notebooks as one course. nbval runs their cells."""

import ast
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "notebooks"
LAB, PLANNER = (
    re.findall(r"\((\d\d_\w+\.ipynb)\)", track)
    for track in (FOLDER / "README.md").read_text("utf-8").split("\n## ")[1:]
)


def cells(name):
    return json.loads((FOLDER / name).read_text("utf-8"))["cells"]


def ending(name):
    return "".join(cells(name)[-1]["source"])


def test_the_index_has_every_lesson_and_each_leads_to_the_next():
    assert sorted(path.name for path in FOLDER.glob("[0-9]*.ipynb")) == LAB + PLANNER
    for name, following in pairwise(LAB + PLANNER):
        assert re.findall(r"\((\w+\.ipynb)\)", ending(name))[-1] == following


@pytest.mark.parametrize("name", LAB)
def test_a_lesson_of_the_lab_has_exercises_that_a_test_does(name):
    assert len(re.findall(r"^\d\. ", ending(name).partition("## Exercises")[2], re.M)) in (2, 3)
    assert f'Lesson("{name[:2]}")' in Path(__file__).with_name("test_exercises.py").read_text()


@pytest.mark.parametrize("name", LAB + PLANNER)
def test_a_lesson_uses_only_public_names(name):
    public = set(re.findall(r"^[\w.]+", (ROOT / "tests/public_surface.txt").read_text(), re.M))
    code = "\n".join("".join(each["source"]) for each in cells(name) if each["cell_type"] == "code")
    imported = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("knaplab")
        for alias in node.names
    ]
    used = re.findall(r"\bknaplab\.\w+(?=\()", code)
    assert {*imported, *used} <= public
    assert not re.search(r"\._[a-z]|\.state\b", code)


@pytest.mark.parametrize("name", LAB + PLANNER)
def test_a_lesson_reads_without_running(name):
    text = (FOLDER / name).read_text("utf-8")
    outputs = [output for cell in cells(name) for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    complaints = str([each for each in outputs if each.get("name") == "stderr"])
    assert not re.search("Warning|compiling", complaints)
    assert "jupyter.widget" not in text
    assert not re.search(r"site-packages|/(home|root|tmp|work|Users)/[a-z]{3}", text)
    assert len(text) < 100_000
