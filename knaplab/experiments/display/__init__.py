"""Figures and HTML without widgets, which the tabs, the notebooks and the report all share."""

from importlib.resources import files


def asset(name: str) -> str:
    return (files(__name__) / "assets" / name).read_text(encoding="utf-8")


def plotly_source() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
