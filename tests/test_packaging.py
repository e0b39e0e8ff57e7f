import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE_IT = """
import knaplab, knaplab.ui
assert "unpacked" in knaplab.__file__
assert "unpacked" in str(knaplab.ui.NOTEBOOKS)
assert (knaplab.ui.NOTEBOOKS / "dashboard.ipynb").exists()
assert knaplab.ui.NOTEBOOKS.with_name("docs").joinpath("planner/chunks.md").exists()
assert len(knaplab.example("llama3-8b")) == 328
assert knaplab.ui.Dashboard().panels["Race"]
"""


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
        packed = set(archive.namelist())
    files = {path for path in (ROOT / "knaplab").rglob("*.*") if "__pycache__" not in path.parts}
    assert {path.relative_to(ROOT).as_posix() for path in files} <= packed
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "unpacked")}
    subprocess.run([sys.executable, "-c", USE_IT], cwd=tmp_path, env=environment, check=True)


def test_conda_and_pip_ask_for_the_same_packages():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = re.findall(r"^  - (\S+)$", (ROOT / "environment.yml").read_text(), re.M)
    listed = {each.replace("matplotlib-base", "matplotlib") for each in listed}  # Without Qt.
    listed = {each.replace("_", "-") for each in listed}
    assert {each for each in wanted if ";" not in each} <= listed


def test_importing_loads_nothing_heavy():
    code = "import sys, knaplab, knaplab.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "knaplab.solvers" in loaded
    assert loaded.isdisjoint({"numba", "scipy", "torch", "ipywidgets", "plotly", "voila"})
