"""The lab stands alone, and what was released is still there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from knaplab.cli import main
from knaplab.peak import example_step, simulate

ROOT = Path(__file__).parents[1]
THE_LAB = """
import knaplab, knaplab.cli, knaplab.ui
assert "alone" in knaplab.__file__
knaplab.write(knaplab.example("gpt2"), "gpt2.json")
problem = knaplab.read("gpt2.json")
assert knaplab.measure(problem).solution == knaplab.solve(problem)
board = knaplab.ui.Dashboard()
for index in range(len(board.tabs.titles)):
    board.tabs.selected_index = index
assert list(board.panels) == ["Race", "How it works", "Scaling", "Trade-off"]
assert knaplab.cli.main(["solve", "gpt2.json"]) == 0
"""


def test_the_lab_works_with_the_planners_folders_deleted(tmp_path):
    copy = shutil.copytree(ROOT / "knaplab", tmp_path / "alone" / "knaplab")
    for folder in ("peak", "pytorch"):
        shutil.rmtree(copy / folder)
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    subprocess.run([sys.executable, "-c", THE_LAB], cwd=tmp_path, env=environment, check=True)


def parameters(line):
    name, _, listed = line.partition("(")
    return name, [each for each in re.split(r", (?![^(]*\), )", listed[:-1]) if each]


def test_every_released_name_and_argument_is_still_pinned():
    today = dict(map(parameters, (ROOT / "tests/public_surface.txt").read_text().splitlines()))
    for release in (ROOT / "tests/released").glob("*.txt"):
        for name, released in map(parameters, release.read_text().splitlines()):
            assert not released or [each for each in today[name] if each in released] == released
            assert name in today


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("capture", "--step --measure"),
        ("solve", "--memory-column --runtime-column --name-column --memory-unit --runtime-unit"),
        ("fit", "--memory --batch --tokens --precision --optimizer --lora --no-accumulate"),
        ("fit", "--devices --device --json --output --list --regenerate"),
        ("bench", "ratios checkpoints steptime fit"),
    ],
)
def test_more_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_what_compile_returns_keeps_its_plans():
    torch = pytest.importorskip("torch")
    import knaplab.pytorch as kt

    model = torch.nn.Linear(2, 2)
    step = kt.compile(model, peak="1 MB")
    assert (step.model, step.plans, kt.Solver().plans) == (model, [], [])


def test_simulate_takes_a_set():
    step = example_step("small-llama")
    assert simulate(step, set(step.stock[0.3])) == simulate(step, step.stock[0.3])
