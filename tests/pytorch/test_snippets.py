"""The examples of `knaplab.pytorch` run as they are printed."""

import re
from pathlib import Path

import pytest

from tests.support import needs_compiler

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]


def names_after_the_snippet(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    names = {}
    exec(next(block for block in blocks if "import knaplab.pytorch" in block), names)
    return names


@needs_compiler
def test_the_compiled_snippet_trains_within_its_budget():
    names = names_after_the_snippet("docs/planner/budget.md")
    (plan,) = names["step"].plans
    assert 0 < plan.saved_bytes <= plan.budget
    assert all(parameter.grad is not None for parameter in names["model"].parameters())


def test_the_checkpoint_snippet_trains_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_after_the_snippet("docs/planner/checkpoints.md")
    plan, peak = names["plan"], names["kt"].measure_peak(names["model"], names["batch"])
    assert peak <= plan.limit < plan.peak_without_checkpoints


def test_the_trainer_snippet_prints_the_summary_that_follows_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names_after_the_snippet("docs/planner/trainers.md")
    shown = re.search(
        r"```text\n(.*?)```", (ROOT / "docs/planner/trainers.md").read_text("utf-8"), re.S
    )[1]
    # The figures depend on the kernels of the machine.
    assert re.sub(r"[\d.]+", "0", shown) in re.sub(r"[\d.]+", "0", capsys.readouterr().out)


def test_the_guarantees_snippet_shows_the_error(capsys):
    names_after_the_snippet("docs/planner/guarantees.md")
    assert "cannot be recomputed: its recomputation gave other values" in capsys.readouterr().out


def test_the_chunks_snippet_goes_below_the_floor():
    names = names_after_the_snippet("docs/planner/chunks.md")
    assert names["plan"].chunks.head == "lm_head"


def test_the_readmes_line_plans_a_trainer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = names_after_the_snippet("docs/planner/trainers.md")
    capsys.readouterr()
    exec(re.search(r"```py\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1], names)
    assert "in 23.7 GB. On a CPU that counts tensors only" in capsys.readouterr().out
