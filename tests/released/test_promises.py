"""What the releases offered still works, and documented names beyond the pinned list stay."""

import inspect
import pickle
from itertools import takewhile
from pathlib import Path

import pytest

import knaplab
from knaplab.cli import main
from knaplab.peak import example_step, fit, simulate

HERE = Path(__file__).parent


def signatures(path):
    lines = (line.removesuffix(")").partition("(") for line in path.read_text().splitlines())
    return {name: list(filter(None, parameters.split(", "))) for name, _, parameters in lines}


def by_position(parameters):
    return list(takewhile(lambda each: not each.startswith("*"), parameters))


@pytest.mark.parametrize("release", sorted(HERE.glob("surface-*.txt")), ids=lambda path: path.stem)
def test_a_released_signature_only_gains_arguments_that_no_old_call_notices(release):
    now = signatures(HERE.parent / "public_surface.txt")
    for name, before in signatures(release).items():
        # An argument that was required may gain a default.
        own = [n if (n := each.partition("=")[0]) in before else each for each in now[name]]
        assert [each for each in own if each in before] == before, name
        assert by_position(own)[: len(by_position(before))] == by_position(before), name
        assert all(each in before or each == "*" or "=" in each for each in own), name


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("capture", "--step --measure"),
        ("solve", "--memory-column --runtime-column --name-column --memory-unit --runtime-unit"),
        ("fit", "--list --regenerate --memory --batch --tokens --precision --optimizer --lora"),
        ("fit", "--no-accumulate --devices --device --json --output"),
        ("bench", "ratios checkpoints steptime fit"),
    ],
)
def test_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_the_names_of_fit():
    assert {"Answer", "Question", "bundled_model", "model_names", "traced_model"} <= {*fit.__all__}
    dials = "memory batch tokens precision optimizer lora accumulate devices kernels"
    assert list(inspect.signature(fit.Question).parameters)[:9] == dials.split()
    models = "bert-base gemma3-1b gpt2 llama3-8b llama3.2-1b llama3.2-3b mistral-7b qwen3-0.6b"
    assert {*models.split(), "qwen3-8b", "vit-base"} <= {*fit.model_names()}
    answer = fit.Answer(fit.bundled_model("gpt2"), fit.Question("24 GB"))
    names = "assumptions but bytes bytes_without_checkpoints device fits largest_batch parts plan"
    assert {*names.split(), "question", "recompute", "sentence", "snippet"} <= {*dir(answer)}


def test_what_a_solver_and_a_step_with_a_peak_offer():
    torch = pytest.importorskip("torch")
    import knaplab.pytorch as kt

    solver, model = kt.Solver(), torch.nn.Linear(2, 2)
    assert (solver.plans, solver.problems, solver.solutions) == ([], [], [])
    step = kt.compile(model, peak="1 MB")
    assert isinstance(step, torch.nn.Module)
    assert (step.model, step.plans) == (model, [])


def test_simulate_takes_a_set():
    step = example_step("small-llama")
    assert simulate(step, set(step.stock[0.3])) == simulate(step, step.stock[0.3])


@pytest.mark.parametrize("problem", [knaplab.generate("uncorrelated"), knaplab.example("gpt2")])
def test_measure_gives_pytorchs_solvers_the_exact_grid(problem):
    pytest.importorskip("torch")
    assert knaplab.measure(problem, "torch-dp", ram_cap="50 MB").outcome == "out_of_memory"


def test_the_graph_planners_modules_keep_their_paths():
    import knaplab.peak.searching
    from knaplab.peak.bundled import example_step as released
    from knaplab.peak.files import read_step
    from knaplab.peak.plan import Plan

    assert (released, read_step) == (example_step, knaplab.peak.read_step)
    assert (Plan, knaplab.peak.searching.search) == (knaplab.peak.Plan, knaplab.peak.search)
    assert pickle.loads(b"cknaplab.peak.step\nStep\n.") is knaplab.peak.Step
