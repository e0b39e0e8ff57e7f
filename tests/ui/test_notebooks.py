import re

from knaplab.ui.server import copy_notebooks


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
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http|#)([^)#]+\.\w+)[)#]", page.read_text("utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
    assert any(link.name == "chunks.md" and link.parent.parent.name == "mine" for link in links)
