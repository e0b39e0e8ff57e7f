"""Small pieces of HTML. Every string that goes in is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from knaplab.ui.shared.style import SOLVER_COLOURS


def paragraph(text: str, kind: str = "note") -> str:
    """``kind`` is "note", "lead", "warning" or "error". No text gives no paragraph."""
    role = ' role="alert"' if kind == "error" else ""
    return f'<p class="knap-{kind}"{role}>{escape(text)}</p>' if text else ""


def progress(text: str, done: float | None) -> str:
    value = "" if done is None else f' value="{done:.3f}"'
    return f'<p role="status"><progress{value}></progress>{escape(text)}</p>'


def tiles(figures: Iterable[tuple[str, str, str]]) -> str:
    """Headline figures, each a name, a value and a remark."""
    cells = "".join(
        f'<div>{escape(name)}<b>{escape(value)}</b><span class="knap-note">{escape(remark)}</span>'
        "</div>"
        for name, value, remark in figures
    )
    return f'<div class="knap-tiles">{cells}</div>'


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A cell that is a solver's name gets that solver's colour."""
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    names = "".join(f"<th>{escape(name)}</th>" for name in head)
    return f"<table><thead><tr>{names}</tr></thead><tbody>{body}</tbody></table>" if body else ""


def code(text: str) -> str:
    return (
        f'<pre tabindex="0" title="Click to select, then copy">{escape(text)}</pre>' if text else ""
    )


def _cell(text: str) -> str:
    colour = SOLVER_COLOURS.get(text)
    dot = f'<span class="knap-dot" style="background:{colour}"></span>' if colour else ""
    return f"<td>{dot}{escape(text)}</td>"
