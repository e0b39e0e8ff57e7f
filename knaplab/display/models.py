"""Which training step a captured problem's numbers are for."""

import re

from knaplab.problem import Problem
from knaplab.units import format_size

_INPUT = re.compile(r"(\w*) ?\[(\d+(?:, \d+)*)\]")


def step_of(problem: Problem) -> str:
    """Such as "batch 8, 1,024 tokens, float32". It is empty where the problem does not say."""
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
    """The step, if it is known, and the whole of which a budget may be a percentage."""
    step, sizes = step_of(problem), problem._exact_memory
    whole = f"all the items, {format_size(sizes.value(sizes.total()))}"
    if problem.full_memory:
        whole = f"{format_size(problem.full_memory)}, which PyTorch saves when it has no budget"
    step = step and f"These numbers are for one training step: {step}. "
    return f"{step}A percentage is a share of {whole}."


def budget_share(problem: Problem) -> float | None:
    """The budget as such a percentage would give it."""
    sizes = problem._exact_memory
    whole = problem.full_memory or sizes.value(sizes.total())
    return problem.budget / whole if whole else None
