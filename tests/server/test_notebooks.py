import json
import re

import pytest

from knaplab.server import notebooks


def test_copying_keeps_a_users_edits(tmp_path):
    assert notebooks.copy_to(tmp_path) == []
    (tmp_path / "01_race.ipynb").write_text("mine")
    (tmp_path / "03_scaling.ipynb").unlink()
    assert notebooks.copy_to(tmp_path) == ["01_race.ipynb"]
    assert (tmp_path / "01_race.ipynb").read_text() == "mine"
    assert (tmp_path / "03_scaling.ipynb").exists()


@pytest.mark.parametrize(
    "path", sorted(notebooks.folder().glob("[0-9]*.ipynb")), ids=lambda path: path.stem
)
def test_a_lesson_reads_without_running(path):
    text = path.read_text(encoding="utf-8")
    outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Warning" not in str([each for each in outputs if each.get("name") == "stderr"])
    assert "jupyter.widget" not in text
    assert not re.search(r"site-packages|/(home|root|tmp|work|Users)/[a-z]{3}", text)
    assert len(text) < 100_000
