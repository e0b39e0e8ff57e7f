import subprocess
import sys

import pytest

import knaplab
from knaplab.cli import main
from knaplab.formats.examples import example_names
from knaplab.peak.graph.step import step_names

FACTORIES = """
import torch
from tests.pytorch.compiler import small_models as small

def one():
    return small.mlp()

def two():
    return small.Broken(), {"x": small.mlp()[1]}

def no_inputs():
    return small.mlp()[0]

def cheap():
    return torch.nn.Tanh(), (torch.ones(3, requires_grad=True),)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pytest.importorskip("torch", minversion="2.13")
    (tmp_path / "my_factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_factories", raising=False)
    return tmp_path


def test_a_factory_in_the_current_folder_is_captured_with_progress(folder, capsys):
    assert main(["capture", "my_factories:one", "-o", "mlp.json", "--backend", "aot_eager"]) == 0
    assert knaplab.read(folder / "mlp.json").modules == ("0", "2", "4")
    assert str(folder) not in (folder / "mlp.json").read_text()
    printed = capsys.readouterr()
    assert "tracing" in printed.err and "items: 3" in printed.out


def test_several_graphs_go_in_one_file(folder):
    assert main(["capture", "my_factories:two", "--backend", "aot_eager"]) == 0
    graphs = [f"Broken, graph {number}" for number in (1, 2)]
    assert [len(knaplab.read(folder / "two.json", instance=name)) for name in graphs] == [2, 4]


def test_there_is_a_recipe_for_each_bundled_model(folder, capsys):
    assert main(["capture", "--list"]) == 0
    listed = tuple(line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert tuple(name for name in listed if not name.startswith("small-")) == example_names()
    assert set(step_names()) <= set(listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt5"], "no recipe 'gpt5'"),
        (["missing_module:make"], "No module named 'missing_module'"),
        (["my_factories.py:one"], "write net:make"),
        (["my_factories:three"], "no function 'three'"),
        (["my_factories:no_inputs"], "return (model, inputs)"),
        (["my_factories:cheap", "--backend", "aot_eager"], "nothing to plan"),
        (["my_factories:one", "--backend", "fast"], "backend is 'fast'"),
        (["my_factories:one", "-o", "model.txt"], "end the name in .json"),
        (["my_factories:one", "-o", "nowhere/model.json"], "make its folder first"),
    ],
)
def test_bad_input_names_its_cause(folder, capsys, arguments, message):
    assert main(["capture", *arguments]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(folder.glob("*.json"))


def test_without_torch_it_names_the_install_command():
    code = "import sys; sys.modules['torch'] = None; from knaplab.cli import main; sys.exit(main())"
    run = subprocess.run(
        [sys.executable, "-c", code, "capture", "gpt2"], capture_output=True, text=True
    )
    assert run.returncode == 2
    assert "make torch" in run.stderr
