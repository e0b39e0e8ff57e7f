"""The code that repeats runs: it calls the right functions, and gives no secret away."""

import base64
import functools
import re
from random import random

import numpy as np
import pytest

from knaplab import Outcome, Problem, Results, Run, formats, race
from knaplab.experiments.report import report
from knaplab.experiments.run import Origin
from knaplab.solvers.function_source import definition
from knaplab.solvers.registry import solver_infos

TINY = Problem([4, 2, 3], [10, 7, 8], 5)
SECRET = "".join(["hunter", "2"])
CONFIG, WORDS, KEY = {"depth": 1, "password": SECRET}, (SECRET,), 7**99
DEPTH, SHARE, FAR = np.int64(2), 0.25, float("inf")
calls = 0


def unmeasured(solvers):
    """A race's runs, without the time that it takes."""
    return Results(
        Run(TINY, info.name, Outcome.DONE, origin=Origin({}, "race", "", source))
        for info in solver_infos(solvers)
        for source in [definition(info.function, info.name) if info.function else ""]
    )


def repeated(results, monkeypatch):
    """The solvers that the code gives to `race`."""
    monkeypatch.setattr("knaplab.race", lambda problem, solvers, **_: solver_infos(solvers))
    exec(results.code(), names := {})
    return names["results"]


def reads_globals(problem):
    return [CONFIG["depth"], len(SECRET), len(WORDS), KEY % 2]


def closure(token):
    return lambda problem: [len(token)]


def defaults(problem, token=SECRET, *, config=CONFIG):
    return [0]


class Holder:
    def __init__(self):
        self.token = SECRET

    def __call__(self, problem):
        return [0]

    def __repr__(self):
        return repr(self.token)


@pytest.mark.parametrize(
    "function",
    [
        reads_globals,
        closure(SECRET),
        closure(SECRET.encode()),
        defaults,
        functools.partial(defaults, token=SECRET),
        functools.partial(lambda token, problem: [0], SECRET),
        lambda problem: reads_globals(problem),
        Holder(),
        Holder().__call__,
    ],
)
def test_no_file_holds_a_value_but_plain_numbers(function):
    results = unmeasured([function])
    page = report(results).decode()
    embedded = base64.b64decode(re.search(r'application/json;base64,([^"]*)', page)[1]).decode()
    for text in (results.code(), formats.dumps(results).decode(), page, embedded):
        assert SECRET not in text
        assert str(KEY) not in text
        assert "Fill this in" in text
    compile(results.code(), "code", "exec")


def module(folder, name, source):
    (path := folder / f"{name}.py").write_text(source)
    exec(compile(source, path, "exec"), names := {"__name__": name})
    return names


@pytest.mark.parametrize(
    "names",
    [
        ["bias +1", "bias -1", "bias 1 2"],
        ["x²", "x2", "½"],
        ["ﬁ", "fi", "🙂"],
        ["problem", "results", "knaplab"],
        ["print", "len", "class"],
        ["mine", "make_mine", "helper"],
        ["mine!", "mine", "K"],
        ["it's\n", '"', "__debug__"],
    ],
    ids=ascii,
)
def test_each_name_gets_its_own_function(names, tmp_path, monkeypatch):
    source = "K = {}\ndef helper(): return K\ndef mine(problem): return [helper(), len(problem)]\n"
    functions = [module(tmp_path, f"m{k}", source.format(k))["mine"] for k in range(3)]
    results = unmeasured(dict(zip(names, functions, strict=True)) | {"dp": "dp"})
    *again, ours = repeated(results, monkeypatch)
    assert [info.name for info in (*again, ours)] == [*names, "dp"]
    assert [info.function(TINY) for info in again] == [[0, 3], [1, 3], [2, 3]]


def shifted(by):
    def inner(problem):
        return [by]

    return inner


def both(one, other):
    return lambda problem: one(problem) + other(problem)


def doubling(function):
    return lambda problem: function(problem) * 2


@doubling
def doubled(problem):
    return [1]


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def counts(problem: Problem, unused: "Holder" = None) -> Holder:
    global calls
    calls += 1
    return [calls > 0, fibonacci(9), DEPTH, SHARE, FAR, random() < 1]


def with_text():
    def mine(problem):
        """Its text is
        on two lines."""
        return """a
        b"""

    return mine


def labelled(name):
    function = shifted(5)
    function.__name__ = name
    return function


@pytest.mark.parametrize(
    "function",
    [
        both(shifted(1), shifted(2)),
        both(functools.partial(lambda k, problem: [k], 3), both(shifted(0), doubled)),
        doubled,
        counts,
        with_text(),
        labelled("k=5, deep"),
        lambda problem, inner=doubled: [DEPTH + 1 for DEPTH in inner(problem)] + [DEPTH],
    ],
)
def test_the_listed_function_is_the_same_function(function, monkeypatch):
    results = unmeasured([function, function])
    assert "Fill this in" not in results.code()
    again = repeated(results, monkeypatch)
    assert [info.name for info in again] == [run.solver for run in results]
    assert [info.function(TINY) for info in again] == [function(TINY)] * 2


DECORATED = """
import functools
def top(n):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(problem): return function(problem)[:n]
        return wrapper
    return decorate
solvers = []
for n in (1, 3):
    @top(n)
    def first(problem): return [0, 1, 2, 3]
    solvers.append(first)
"""


def test_a_decorators_argument_that_has_changed_is_not_guessed(tmp_path):
    earlier, last = (definition(f, "first") for f in module(tmp_path, "m", DECORATED)["solvers"])
    assert "decorators_n = ...  # Fill this in: the decorator's argument" in earlier
    exec(earlier.replace("n = ...", "n = 1"), filled := {})
    exec(last, kept := {})
    assert (filled["first"](TINY), kept["first"](TINY)) == ([0], [0, 1, 2])


def test_two_measurements_of_one_name_keep_their_own_functions(monkeypatch):
    results = Results(
        Run(TINY, "inner", Outcome.DONE, origin=Origin(definition=definition(shifted(k), "inner")))
        for k in (0, 1)
    )
    monkeypatch.setattr("knaplab.measure", lambda problem, solver: solver(problem))
    monkeypatch.setattr("knaplab.Results", list)
    exec(results.code(), names := {})
    assert names["results"] == [[0], [1]]


def test_a_real_race_is_repeated_under_its_names():
    exec(race(TINY, {"bias +1": shifted(0), "bias -1": shifted(1)}).code(), names := {})
    again = [(run.solver, run.runtime_saved) for run in names["results"]]
    assert again == [("bias +1", 10), ("bias -1", 7)]
