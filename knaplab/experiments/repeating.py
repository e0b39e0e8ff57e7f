"""Python source that repeats experiments, worked out from their runs."""

import ast
import builtins
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.experiments.experiment import Experiment
from knaplab.experiments.run import Run
from knaplab.formats.examples import FAMILIES, example, example_names, generate, suite
from knaplab.formats.problems import ProblemOutline
from knaplab.problem import Problem
from knaplab.solvers.function_source import FILL_IN, free_name, in_own_scope, variable_for
from knaplab.solvers.registry import TABLE

RUNS_FILE = "runs.json"
_MOST_ITEMS_INLINE, _WIDTH = 50, 100


def repeating_code(parts: Sequence[Experiment], stored: Sequence[Run]) -> str:
    """Code that repeats experiments. A long problem is read from ``stored``, in `RUNS_FILE`."""
    blocks = ["import knaplab"]
    names = [f"results_{n + 1}" for n in range(len(parts))] if len(parts) > 1 else ["results"]
    for name, part in zip(names, parts, strict=False):
        solvers = _Definitions(["problem", "problems", "runs", *names])
        statements = _statements(part, stored, name, solvers)
        blocks += [*solvers.blocks, f"{statements}\nprint({name})"]
    return "\n\n".join(blocks) + "\n"


class _Definitions:
    """The source of one experiment's functions, arranged so that none replaces another's names."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.blocks: list[str] = []
        self._variables: dict[tuple[str, str], str] = {}
        self._bound = dict.fromkeys([*vars(builtins), *reserved], "") | _bindings("import knaplab")

    def reference(self, run: Run) -> str:
        """The code for a run's solver. A function is defined the first time."""
        if run.solver in TABLE:
            return repr(run.solver)
        key = run.solver, run.origin.definition
        if key not in self._variables:
            variable = own = variable_for(run.solver)
            text = run.origin.definition or f"{own} = ...  # {FILL_IN}."
            if any(self._bound.get(name, how) != how for name, how in _bindings(text).items()):
                makers = [name.removeprefix("make_") for name in self._bound]
                variable = free_name(own, {*self._bound, *makers})
                text = in_own_scope(text, own, variable)
            # The variable is never shared: the same text may use another solver's constants.
            self._bound |= _bindings(text) | {variable: ""}
            self._variables[key] = variable
            self.blocks.append(text)
        return self._variables[key]

    def listed(self, runs: Sequence[Run]) -> str:
        """The ``solvers`` of a race or a sweep. A function that was not run left no source."""
        named = {run.solver: self.reference(run) for run in runs}
        named |= {name: repr(name) for name in runs[-1].origin.not_run if name in TABLE}
        # A mapping refuses a comma, so such a name is the function's own.
        if named.keys() <= TABLE.keys() or any("," in name for name in named):
            return f"[{', '.join(named.values())}]"
        return "{" + ", ".join(f"{name!r}: {code}" for name, code in named.items()) + "}"


def _bindings(text: str) -> dict[str, str]:
    """The global names that some source sets, each with the statement that does it."""
    found: dict[str, str] = {}
    with suppress(
        SyntaxError, ValueError, RecursionError, MemoryError
    ):  # A file may hold anything.
        for node in ast.parse(text).body:
            names = [node.name] if isinstance(node, ast.FunctionDef) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [each.asname or each.name for each in node.names]
            elif isinstance(node, ast.Assign):
                names = [each.id for each in node.targets if isinstance(each, ast.Name)]
            # Two values that are left out look alike, but may differ.
            is_blank = ast.unparse(node).endswith("= ...")
            found |= dict.fromkeys(names, text if is_blank else ast.dump(node))
    return found


def problem_code(problem: Problem) -> str:
    """Code that constructs a problem, with every field that a solver could read."""
    arguments = {
        field: value.tolist() if isinstance(value, np.ndarray) else value
        for field, value in problem._arguments().items()
        if field in ("memory", "runtime", "budget") or (field != "about" and value)
    }
    return _call("Problem", **arguments)


def _statements(part: Experiment, stored: Sequence[Run], name: str, solvers: _Definitions) -> str:
    first = part.runs[0]
    limits = {"ram_cap": first.ram_cap, "time_limit": first.time_limit}
    if part.kind == "sweep" and (recipe := _recipe(first.problem)):
        repeats = Counter((run.problem, run.solver) for run in part.runs).most_common(1)[0][1]
        sizes = {"items": part.items, "cells": part.cells, "repeats": repeats}
        return f"{name} = {_call('sweep', solvers.listed(part.runs), **sizes, **recipe, **limits)}"
    options = _changed(cells=first.cells, threads=max(run.threads for run in part.runs))
    if part.kind == "suite":
        if len({run.cells for run in part.runs}) > 1:  # The race chose them.
            options.pop("cells", None)
        call = _call("race", "problems", solvers.listed(part.runs), **limits, **options)
        return f"{_problems(part.runs, stored)}\n{name} = {call}"
    if part.kind == "race" and part.origin.experiment == "race":
        call = _call("race", "problem", solvers.listed(part.runs), **limits, **options)
        return f"problem = {_problem(first, stored)}\n{name} = {call}"
    lines, problem = ["runs = []"], None
    for run in part.runs:
        if run.problem != problem:
            problem = run.problem
            lines.append(f"problem = {_problem(run, stored)}")
        options = _changed(
            ram_cap=run.ram_cap, time_limit=run.time_limit, cells=run.cells, threads=run.threads
        )
        call = _call("measure", "problem", solvers.reference(run), **options)
        lines.append(f"runs.append({call})")
    return "\n".join([*lines, f"{name} = knaplab.Results(runs)"])


def _changed(threads: int, **options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return given | ({"threads": threads} if threads > 1 else {})


def _problems(runs: Sequence[Run], stored: Sequence[Run]) -> str:
    firsts = [run for run in runs if run.solver == runs[0].solver]
    if [run.problem for run in firsts] == suite():
        return "problems = knaplab.suite()"
    lines = (f"problem = {_problem(run, stored)}" for run in firsts)
    return "problems = []\n" + "\n".join(f"{line}\nproblems.append(problem)" for line in lines)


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
    if isinstance(problem, ProblemOutline):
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
