"""Python source that repeats experiments. It is worked out from their runs, so it cannot differ."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.outline import Outline
from knaplab.instances import FAMILIES, example, example_names, generate
from knaplab.problem import Problem
from knaplab.results.experiment import Experiment
from knaplab.run import Run
from knaplab.solvers.functions.listing import variable_for
from knaplab.solvers.table import TABLE

RUNS_FILE = "runs.json"

_MOST_ITEMS_INLINE, _WIDTH = 50, 100


def repeating_code(parts: Sequence[Experiment], stored: Sequence[Run]) -> str:
    """``stored`` are the runs of `RUNS_FILE`, from which a problem too long to list is read."""
    blocks = ["import knaplab"]
    for number, part in enumerate(parts):
        definitions = {
            run.origin.definition or f"{variable_for(run.solver)} = ...  # Fill this in.": None
            for run in part.runs
            if run.solver not in TABLE
        }
        name = f"results_{number + 1}" if len(parts) > 1 else "results"
        blocks += [*definitions, f"{_statements(part, stored, name)}\nprint({name})"]
    return "\n\n".join(blocks) + "\n"


def problem_code(problem: Problem) -> str:
    """A call of the constructor, with all that a solver could read."""
    arguments = {
        field: value.tolist() if isinstance(value, np.ndarray) else value
        for field, value in problem._arguments().items()
        if field in ("memory", "runtime", "budget") or (field != "about" and value)
    }
    return _call("Problem", **arguments)


def _statements(part: Experiment, stored: Sequence[Run], name: str) -> str:
    first, solvers = part.runs[0], f"[{', '.join(map(_solver, part.solvers))}]"
    limits = {"ram_cap": first.ram_cap, "time_limit": first.time_limit}
    if part.kind == "sweep" and (recipe := _recipe(first.problem)):
        repeats = Counter((run.problem, run.solver) for run in part.runs).most_common(1)[0][1]
        sizes = {"items": part.items, "cells": part.cells, "repeats": repeats}
        return f"{name} = {_call('sweep', solvers, **sizes, **recipe, **limits)}"
    if part.kind == "race" and part.origin.experiment == "race":
        options = _changed(cells=first.cells, threads=max(run.threads for run in part.runs))
        call = _call("race", "problem", solvers, **limits, **options)
        return f"problem = {_problem(first, stored)}\n{name} = {call}"
    lines, problem = ["runs = []"], None
    for run in part.runs:
        if run.problem != problem:
            problem = run.problem
            lines.append(f"problem = {_problem(run, stored)}")
        options = _changed(
            ram_cap=run.ram_cap, time_limit=run.time_limit, cells=run.cells, threads=run.threads
        )
        lines.append(f"runs.append({_call('measure', 'problem', _solver(run.solver), **options)})")
    return "\n".join([*lines, f"{name} = knaplab.Results(runs)"])


def _changed(threads: int, **options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return given | ({"threads": threads} if threads > 1 else {})


def _solver(name: str) -> str:
    return repr(name) if name in TABLE else variable_for(name)


def _problem(run: Run, stored: Sequence[Run]) -> str:
    problem, sources = run.problem, dict[str, Callable[[], Problem]]()
    if recipe := _recipe(problem):
        recipe = recipe | {"items": len(problem), "budget": problem.budget}
        recipe |= {"total": problem.about["total"]} if "total" in problem.about else {}
        sources[_call("generate", **recipe)] = partial(generate, **recipe)
    for name in example_names():
        if example(name).title == problem.title:
            call = f"knaplab.example({name!r}).with_budget({problem.budget!r})"
            sources[call] = partial(example(name).with_budget, problem.budget)
    if isinstance(problem, Outline):
        return f"{next(iter(sources), '...')}  # Check this: the file does not hold the items."
    for call, make in sources.items():
        with suppress(InvalidProblem):
            if make() == problem:  # A description stays on a problem whose budget was changed.
                return call
    if len(problem) <= _MOST_ITEMS_INLINE:
        return problem_code(problem)
    place = next(place for place, each in enumerate(stored) if each.problem == problem)
    return f"knaplab.read_runs({RUNS_FILE!r})[{place}].problem  # The JSON of these runs."


def _recipe(problem: Problem) -> dict[str, Any]:
    family, seed = problem.about.get("family"), problem.about.get("seed", "")
    is_generated = family in FAMILIES and seed.isdecimal() and len(seed) < 20
    return {"family": family, "seed": int(seed)} if is_generated else {}


def _call(function: str, *code: str, **values: Any) -> str:
    arguments = [*code, *(f"{name}={value!r}" for name, value in values.items())]
    if len(line := f"knaplab.{function}({', '.join(arguments)})") <= _WIDTH - 12:
        return line
    return f"knaplab.{function}(\n" + "".join(f"    {each},\n" for each in arguments) + ")"
