"""A package that is missing or too old gets one error, which names all that is lacking."""

import pydoc
import runpy
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import knaplab
from knaplab import errors
from knaplab.cli import main
from knaplab.solvers.registry import available_solvers, has_torch

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PACKAGES = {each.partition(">=")[0]: each for each in EXTRAS["recipes"]}


@pytest.fixture
def only(monkeypatch):
    """Pretend that these releases are all that is installed of the recipes' packages."""

    def install(**releases):
        def find_spec(name):
            return name in releases

        finder = SimpleNamespace(util=SimpleNamespace(find_spec=find_spec))
        monkeypatch.setattr(errors, "importlib", finder)
        monkeypatch.setattr(errors, "metadata", SimpleNamespace(version=releases.get))
        has_torch.cache_clear()

    yield install
    has_torch.cache_clear()


def test_the_extras_install_what_the_messages_ask_for():
    names = "ACCELERATE BITSANDBYTES PEFT TORCH TRANSFORMERS TRL"
    assert EXTRAS["recipes"] == [getattr(errors, name) for name in names.split()]
    assert EXTRAS["torch"] == [errors.TORCH]


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("fit gpt2 --memory 8GB --device cpu", "torch"),
        ("fit llama3.2-1b --memory 8GB --device cpu --lora 8", "torch peft"),
        ("fit gpt2 --memory 8GB --lora 8 --quantize 4bit", "torch peft bitsandbytes"),
        ("fit --regenerate", "torch peft bitsandbytes"),
        ("bench chunks", "torch peft"),
        ("bench trainer fit", "torch peft accelerate trl bitsandbytes"),
    ],
)
def test_a_command_names_all_that_is_missing(only, capsys, command, missing):
    only()
    assert main(command.split()) == 2
    advice, _, install = capsys.readouterr().err.partition("pip install ")
    wanted = {f'"{PACKAGES[name]}"' for name in ("transformers", *missing.split())}
    assert set(install.split()) == wanted
    assert "make torch" in advice


def test_what_is_too_old_is_named_beside_what_is_missing(only, capsys):
    only(torch="2.11.0a0+a6c236b", transformers="4.56.2", bitsandbytes="0.100.0")
    assert main(["fit", "--regenerate"]) == 2
    assert capsys.readouterr().err == (
        "knaplab: --regenerate needs transformers 5.23 or later (you have 4.56.2) and peft: run "
        '`make torch` in a clone of knaplab, or: pip install "transformers>=5.23" "peft>=0.19"\n'
    )


def test_a_checkout_without_a_release_number_gets_a_try(tmp_path, monkeypatch):
    (tmp_path / "unreleased.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("unreleased")
    errors.require("It", "unreleased>=1.0")


@pytest.mark.parametrize("releases", [{}, {"torch": "2.9.1"}])
def test_the_planner_and_pytorchs_solvers_need_torch(only, releases):
    only(**releases)
    with pytest.raises(ImportError, match=r'knaplab\.pytorch needs torch.*"torch>=2.11"$'):
        runpy.run_path(ROOT / "knaplab/pytorch/__init__.py")
    with pytest.raises(ImportError, match=r'torch-dp needs torch.*"torch>=2.11"$'):
        knaplab.solve(knaplab.example("gpt2"), "torch-dp")
    assert "torch-dp" not in available_solvers()


@pytest.mark.parametrize(
    ("command", "install"),
    [
        ("capture mine:make", '"torch>=2.13"'),
        ("capture gpt2", '"torch>=2.13" "transformers>=5.23"'),
        ("bench inductor", '"torch>=2.13" "transformers>=5.23"'),
    ],
)
def test_the_compilers_commands_need_a_later_torch(only, capsys, command, install):
    only(torch="2.11.0")
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert "needs torch 2.13 or later (you have 2.11.0)" in message
    assert message.endswith(f": pip install {install}\n")
    assert "make torch" not in message  # It would keep 2.11.


def test_an_early_torch_costs_only_the_compiler(only):
    kt = pytest.importorskip("knaplab.pytorch", exc_type=ImportError)
    only(torch="2.11.0")
    with pytest.raises(ImportError, match=r"kt\.compile needs torch 2\.13 or later"):
        kt.compile  # noqa: B018
    assert "checkpoint(model" in pydoc.render_doc(kt, renderer=pydoc.plaintext)


def test_a_trainer_needs_the_libraries_that_were_run(only, monkeypatch):
    kt = pytest.importorskip("knaplab.pytorch", exc_type=ImportError)
    library = ModuleType("transformers.trainer")
    library.Trainer = type("Trainer", (), {})
    monkeypatch.setitem(sys.modules, library.__name__, library)
    only(torch="2.11.0", transformers="4.56.2", accelerate="1.10.1")
    with pytest.raises(ImportError, match=r'"transformers>=5.23" "accelerate>=1.12"$'):
        kt.checkpoint(library.Trainer(), peak="1 GB")
