"""The dashboard, its tabs as widgets, and the servers that show them.

Each folder except ``shared`` is a tab: ``race`` defines ``RacePanel``, and so on. A panel only
draws. Its ``state`` holds the logic, and has no widgets or charts.
"""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

# A wheel has the notebooks inside the package, and a checkout has them beside it.
NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
if not NOTEBOOKS.is_dir():
    NOTEBOOKS = NOTEBOOKS.parents[1] / "notebooks"

_TAB_FOLDERS = [m.name for m in pkgutil.iter_modules(__path__) if m.ispkg and m.name != "shared"]
__all__ = ["Dashboard", *(f"{folder.title()}Panel" for folder in _TAB_FOLDERS)]


def __getattr__(name: str) -> Any:
    """Import a panel when it is first used, so that a page loads only what it shows."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f".{name.removesuffix('Panel').lower()}", __name__), name
    )
