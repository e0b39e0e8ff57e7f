"""One panel for each tab. A panel only draws; its ``state`` holds the logic and has no widgets."""

import importlib
from typing import Any

_HOMES = {
    "Dashboard": "knaplab.ui.dashboard",
    "RacePanel": "knaplab.ui.race",
    "WalkthroughPanel": "knaplab.ui.walkthrough",
    "ScalingPanel": "knaplab.ui.scaling",
    "TradeoffPanel": "knaplab.ui.tradeoff",
    # The planner's.
    "PeakPanel": "knaplab.ui.peak",
    "FitPanel": "knaplab.ui.fit",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a panel when it is first used, so that a page loads only what it shows."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
