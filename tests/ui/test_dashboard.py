"""What it takes to be a tab."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import knaplab
from knaplab import ui

PACKAGE = Path(knaplab.__file__).parent
NEW_TAB = """
from traitlets import Unicode

from knaplab.ui.shared.controls import text
from knaplab.ui.shared.panel import Panel
from knaplab.ui.shared.panel_state import PanelState

class GreetingState(PanelState):
    name = Unicode("you")

class GreetingPanel(Panel):
    ABOUT, NOTEBOOK = "Says hello.", "01_race.ipynb"

    def __init__(self):
        super().__init__()
        self.state = GreetingState()
        self.show(self.state, lambda: None, text(self.state, "name", "Name", "Yours"))
"""
VISIT = """
from knaplab.ui import Dashboard, GreetingPanel

board = Dashboard()
board._restore("tab=hello&name=Ada")
assert isinstance(board.panels["Hello"], GreetingPanel)
assert board.panels["Hello"].state.name == "Ada"
"""


@pytest.mark.slow
def test_a_new_tab_is_one_folder_and_one_row(tmp_path):
    folder = shutil.copytree(PACKAGE, tmp_path / "knaplab") / "ui"
    (folder / "greeting").mkdir()
    (folder / "greeting" / "__init__.py").write_text(NEW_TAB)
    dashboard = folder / "dashboard.py"
    row = '"Hello": "GreetingPanel",'
    dashboard.write_text(dashboard.read_text().replace('"PeakPanel",', f'"PeakPanel", {row}'))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", VISIT], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.glob("ui/*/*state.py")), ids=lambda p: p.parent.name
)
def test_a_state_imports_no_widgets_and_no_chart_styles(path):
    imports = " ".join(re.findall(r"^(?:from|import) .*", path.read_text(), re.MULTILINE))
    assert not re.search(r"widget|\b(controls|browser|style|charts|memory_charts)\b", imports)


def test_a_plans_knapsack_goes_to_the_race_tab():
    board = ui.Dashboard()
    board._restore("tab=will-it-fit&model=gpt2&batch=8&tokens=1024&memory=6+GB")
    fit = board.panels["Will it fit?"]
    fit._to_race.click()
    assert board.tabs.selected_index == 0
    assert board.panels["Race"].state.setup.problem == fit.answer.plan().problem
