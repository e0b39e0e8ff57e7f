"""The first example of `knaplab.pytorch` on each page runs as it is printed."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_snippet_trains_within_its_budget(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    snippets = [block for block in blocks if "import knaplab.pytorch" in block]
    assert snippets, f"{page} has no example of knaplab.pytorch"
    names = {}
    exec(snippets[0], names)
    (plan,) = names["step"].plans
    assert 0 < plan.saved_bytes <= plan.budget
    assert all(parameter.grad is not None for parameter in names["model"].parameters())
