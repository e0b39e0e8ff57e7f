"""The lab stands alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
THE_LAB = """
import knaplab, knaplab.cli, knaplab.ui
assert "alone" in knaplab.__file__
knaplab.write(knaplab.example("gpt2"), "gpt2.json")
problem = knaplab.read("gpt2.json")
assert knaplab.measure(problem).solution == knaplab.solve(problem)
knaplab.write(knaplab.race(problem, [lambda problem: [], "core"]), "report.html")
assert not knaplab.check(lambda problem: [])
board = knaplab.ui.Dashboard()
for index in range(len(board.tabs.titles)):
    board.tabs.selected_index = index
assert list(board.panels) == ["Race", "How it works", "Scaling", "Trade-off"]
from knaplab.server.warming import compile_all
compile_all()
assert knaplab.cli.main(["solve", "gpt2.json"]) == 0
"""


def test_the_lab_works_with_the_planners_folders_deleted(tmp_path):
    copy = shutil.copytree(ROOT / "knaplab", tmp_path / "alone" / "knaplab")
    for folder in ("peak", "pytorch"):
        shutil.rmtree(copy / folder)
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    subprocess.run([sys.executable, "-c", THE_LAB], cwd=tmp_path, env=environment, check=True)
