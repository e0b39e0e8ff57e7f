"""What is listed here is released. Lines may be added, but none changed or removed."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

from knaplab.cli import main
from knaplab.experiments.run import Outcome, Run, Sample
from knaplab.problem import Status
from knaplab.solvers.frontier import Frontier
from knaplab.solvers.registry import SOLVERS

PINNED = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
MODULES = [
    "knaplab",
    "knaplab.compat",
    "knaplab.formats",
    "knaplab.ui",
    "knaplab.peak",
    "knaplab.pytorch",
]
LOOSE = {
    "knaplab.instances.steps": ["example_step"],
    "knaplab.formats.step": ["read_step", "write_step"],
}
# The partitioner calls these. They are not for users.
HOOKS = ("choose_cut", "cut_by_knapsack", "record")


def call(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def members(name, kind):
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for member in sorted({*vars(kind), *fields}):
        if not member.startswith("_") and member not in HOOKS:
            value = vars(kind).get(member)
            yield f"{name}.{member}{call(value) if inspect.isfunction(value) else ''}"


def surface(module):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        is_error = isinstance(value, type) and issubclass(value, Exception)
        made_by_us = (
            name in ("Solution", "Capture", "Compiled", "Plan") or is_error or not callable(value)
        )
        yield (
            full
            if made_by_us
            else full + call(value.__init__ if isinstance(value, type) else value)
        )
        if isinstance(value, type) and not is_error:
            yield from members(full, value)


@pytest.mark.parametrize("name", MODULES)
def test_names_and_arguments(name):
    if name == "knaplab.pytorch":
        pytest.importorskip("torch")
    deeper = tuple(f"{other}." for other in MODULES if len(other) > len(name))
    pinned = [
        line for line in PINNED if line.startswith(f"{name}.") and not line.startswith(deeper)
    ]
    assert list(surface(importlib.import_module(name))) == pinned


def others():
    yield from [*members("Run", Run), *members("Frontier", Frontier)]
    for module, names in LOOSE.items():
        yield from (name + call(getattr(importlib.import_module(module), name)) for name in names)


def test_results():
    assert list(others()) == [line for line in PINNED if not line.startswith("knaplab")]
    assert Sample._fields == ("seconds", "bytes", "progress")
    assert list(Status) == ["optimal", "feasible"]
    assert list(Outcome) == ["done", "out_of_memory", "timed_out", "cancelled", "crashed"]
    assert SOLVERS == ("dp", "hirschberg", "ilp", "greedy", "core")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("", "--port --host --no-browser --token --solver"),
        ("check", "--gap --skip --seed --time-limit --ram-cap"),
        ("lab", "--port --host --no-browser"),
        ("solve", "--budget --instance --solver --time-limit --ram-cap --cells --json --output"),
        ("capture", "--output --backend --list"),
        ("bench", "startup grid models audit scale public hard dashboard published peak inductor"),
    ],
)
def test_commands_and_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())
