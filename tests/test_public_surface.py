"""The names, arguments and flags that the docs and notebooks show, which programs may rely on."""

import dataclasses
import inspect
import pkgutil
from itertools import takewhile
from pathlib import Path

import pytest

import knaplab
from knaplab.cli import main
from knaplab.peak import fit

PINNED = Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def resolved(name):
    path, _, member = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    is_field = dataclasses.is_dataclass(owner) and member in owner.__dataclass_fields__
    return None if is_field else getattr(owner, member)


def parameters_of(function):
    parameters = inspect.signature(function.__init__ if isinstance(function, type) else function)
    bare = [p.replace(annotation=p.empty) for p in parameters.parameters.values()]
    return split(str(inspect.Signature([each for each in bare if each.name != "self"]))[1:])


def split(text):
    return [each for each in text.removesuffix(")").split(", ") if each]


def by_position(parameters):
    return list(takewhile(lambda each: not each.startswith("*"), parameters))


@pytest.mark.parametrize("line", PINNED, ids=lambda line: line.partition("(")[0])
def test_a_documented_name_exists_and_takes_the_same_calls(line):
    name, is_called, arguments = line.partition("(")
    if name.startswith("knaplab.pytorch."):
        is_compilers = name.split(".")[2].lower() in (
            "capture",
            "compile",
            "compiled",
            "plan",
            "solver",
        )
        pytest.importorskip("torch", minversion="2.13" if is_compilers else None)
    value = resolved(name)
    if is_called:
        before, now = split(arguments), parameters_of(value)
        assert [each for each in now if each in before] == before
        assert by_position(now)[: len(by_position(before))] == by_position(before)
        assert all(each in before or each == "*" or "=" in each for each in now)


def test_documented_values():
    assert list(knaplab.Status) == ["optimal", "feasible"]
    assert list(knaplab.Outcome) == ["done", "out_of_memory", "timed_out", "cancelled", "crashed"]
    run = knaplab.measure(knaplab.generate("uncorrelated", 20, 99), "greedy")
    assert run.samples[0]._fields == ("seconds", "bytes", "progress")
    models = "bert-base gemma3-1b gpt2 llama3-8b llama3.2-1b llama3.2-3b mistral-7b qwen3-0.6b"
    assert {*models.split(), "qwen3-8b", "vit-base"} <= {*fit.model_names()}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("", "--port --host --no-browser --token --no-token --solver --version"),
        ("check", "--gap --skip --seed --time-limit --ram-cap"),
        ("lab", "--port --host --no-browser"),
        ("solve", "--budget --instance --solver --time-limit --ram-cap --cells --json --output"),
        ("solve", "--memory-column --runtime-column --name-column --memory-unit --runtime-unit"),
        ("capture", "--output --backend --list --step --measure"),
        ("fit", "--list --regenerate --memory --batch --tokens --precision --optimizer --lora"),
        ("fit", "--no-accumulate --devices --device --json --output"),
        ("bench", "startup grid models audit scale public hard dashboard published peak inductor"),
        ("bench", "ratios checkpoints steptime host fit"),
    ],
)
def test_documented_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())
