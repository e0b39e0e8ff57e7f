"""The recipes of docs/planner/checkpoints.md, as they are printed."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/planner/checkpoints.md"
RECIPES = dict(
    re.findall(r"^### (.*?)\n.*?^```\w+\n(.*?)^```", PAGE.read_text("utf-8"), re.S | re.M)
)


def with_limit(recipe, peak):
    """No small model fills a device, so each recipe also runs with a limit that it can feel."""
    if peak is None:
        return recipe
    changed, count = re.subn(r'memory="[\w ]+"(, optimizer=[\w"]+)?', f"peak={peak}", recipe)
    assert count == 1
    return changed
