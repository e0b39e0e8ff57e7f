from knaplab.ui.server import copy_notebooks
from tests.support import broken_links


def test_copying_keeps_a_users_edits(tmp_path):
    assert copy_notebooks(tmp_path) == []
    (tmp_path / "01_race.ipynb").write_text("mine")
    (tmp_path / "03_scaling.ipynb").unlink()
    assert copy_notebooks(tmp_path) == ["01_race.ipynb"]
    assert (tmp_path / "01_race.ipynb").read_text() == "mine"
    assert (tmp_path / "03_scaling.ipynb").exists() and (tmp_path / "README.md").exists()


def test_every_link_in_the_copies_leads_somewhere(tmp_path):
    copy_notebooks(tmp_path / "mine")
    pages = [page for page in tmp_path.rglob("*") if page.suffix in (".md", ".ipynb")]
    assert [link for page in pages for link in broken_links(page)] == []
    lesson = (tmp_path / "mine/09_fine_tuning.ipynb").read_text("utf-8")
    assert "](knaplab-docs/planner/chunks.md" in lesson
