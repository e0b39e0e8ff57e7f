from knaplab.ui.server import copy_notebooks


def test_copying_keeps_a_users_edits(tmp_path):
    assert copy_notebooks(tmp_path) == []
    (tmp_path / "01_race.ipynb").write_text("mine")
    (tmp_path / "03_scaling.ipynb").unlink()
    assert copy_notebooks(tmp_path) == ["01_race.ipynb"]
    assert (tmp_path / "01_race.ipynb").read_text() == "mine"
    assert (tmp_path / "03_scaling.ipynb").exists() and (tmp_path / "README.md").exists()
