"""Small pieces of HTML, and captions for a problem. Every string that goes into HTML is escaped."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from html import escape

from knaplab.experiments.display.style import solver_colours
from knaplab.problem import Problem
from knaplab.solvers.registry import TABLE
from knaplab.units import format_size

_INPUT = re.compile(r"(\w*) ?\[(\d+(?:, \d+)*)\]")


def paragraph(text: str, kind: str = "note") -> str:
    """A paragraph, or nothing for empty text.

    ``kind`` is "note", "way", "stale", "lead", "verdict", "heading", "warning" or "error".
    """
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
    """A table whose cells carry their headings, which a narrow page shows beside them."""
    rows = list(rows)
    colours = solver_colours(row[head.index("Solver")] for row in rows if "Solver" in head)
    cell = partial(_cell, colours)
    body = "".join(f"<tr>{''.join(map(cell, head, row))}</tr>" for row in rows)
    names = "".join(f"<th>{escape(name)}</th>" for name in head)
    return f"<table><thead><tr>{names}</tr></thead><tbody>{body}</tbody></table>" if body else ""


def bullets(title: str, lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<b>{escape(title)}</b><ul class="knap-note">{items}</ul>'


def code(text: str) -> str:
    return (
        f'<pre tabindex="0" title="Click to select, then copy">{escape(text)}</pre>' if text else ""
    )


def folded(summary: str, content: str, *, is_open: bool = False) -> str:
    """A collapsible section. ``content`` is HTML already."""
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"


def in_notebook(content: str) -> str:
    """Keep MathJax from reading users' dollar signs. ``content`` is HTML already."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _cell(colours: dict[str, str], heading: str, text: str) -> str:
    """A solver gets its colour and its plain label."""
    content = escape(text)
    if heading == "Solver":
        label = TABLE[text].label if text in TABLE else ""
        dot = f'<span class="knap-dot" style="background:{colours[text]}"></span>'
        content = f'{dot}{content} <span class="knap-note">{escape(label)}</span>'
    return f'<td data-head="{escape(heading)}">{content}</td>'


def step_of(problem: Problem) -> str:
    """Describe a captured training step, if it is known: "batch 8, 1,024 tokens, float32"."""
    inputs = problem.about.get("inputs", "")[:200]
    shapes = {name: list(map(int, sizes.split(", "))) for name, sizes in _INPUT.findall(inputs)}
    tokens, pixels = shapes.get("input_ids", []), shapes.get("pixel_values", [])
    words = [f"inputs {inputs}"] if inputs else []
    if len(tokens) == 2:
        labels = shapes.get("labels", tokens)
        out = f" in and {labels[1]:,} out" if len(labels) == 2 and labels != tokens else ""
        words = [f"batch {tokens[0]:,}", f"{tokens[1]:,} tokens{out}"]
    elif len(pixels) == 4:
        words = [f"batch {pixels[0]:,}", f"images of {pixels[2]} × {pixels[3]}"]
    return ", ".join(filter(None, [*words, problem.about.get("precision", "")[:60]]))


def what_a_share_means(problem: Problem) -> str:
    """Describe the training step, and the total of which a budget is a percentage."""
    step, sizes = step_of(problem), problem._exact_memory
    whole = f"all the items, {format_size(sizes.value(sizes.total()))}"
    if problem.full_memory:
        whole = f"{format_size(problem.full_memory)}, which PyTorch saves when it has no budget"
    step = step and f"These numbers are for one training step: {step}. "
    return f"{step}A percentage is a share of {whole}."


def budget_share(problem: Problem) -> float | None:
    """The budget as a share of that total."""
    sizes = problem._exact_memory
    whole = problem.full_memory or sizes.value(sizes.total())
    return problem.budget / whole if whole else None
