import gzip
import json
from dataclasses import asdict

import pytest

from knaplab import InvalidProblem
from knaplab.peak import simulate
from knaplab.peak.graph.step import example_step, read_step, step_names, write_step
from tests.peak.graph.toy_steps import chain


@pytest.mark.parametrize("name", ["step.json", "step.json.gz"])
def test_a_step_comes_back_whole(tmp_path, name):
    step = chain(stock={0.5: [1, 3]}, measurements=[("a", "b", 1, 2)], about={"é": "<b>"})
    write_step(step, tmp_path / name)
    assert asdict(read_step(tmp_path / name)) == asdict(step)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "problem"}, "of the kind 'problem'"),
        ({"colour": 1}, "no field 'colour'"),
        ({"reads": None}, "reads is a NoneType"),
        ({"stock": [1]}, "pairs"),
        ({"gradients": [99]}, "gradients holds 99"),
    ],
)
def test_a_bad_file_names_itself_and_its_fault(tmp_path, change, message):
    path = tmp_path / "step.json"
    write_step(chain(), path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InvalidProblem, match=f"step.json: .*{message}"):
        read_step(path)


def test_missing_fields_and_damage_are_refused(tmp_path):
    path = tmp_path / "step.json.gz"
    path.write_text('{"format": "knaplab", "version": 1, "kind": "step"}')
    with pytest.raises(InvalidProblem, match='"ops" is missing'):
        read_step(path)
    path.write_bytes(gzip.compress(path.read_bytes())[:-12])
    with pytest.raises(InvalidProblem, match="damaged"):
        read_step(path)
    with pytest.raises(InvalidProblem, match="end the name in"):
        write_step(chain(), tmp_path / "step.csv")


@pytest.mark.parametrize("name", ["gpt2", "llama3-8b", "resnet50", "small-llama"])
def test_bundled_steps_hold_pytorchs_plans(name):
    assert name in step_names()
    step = example_step(name)
    assert len(step.stock) == 21
    assert simulate(step, step.stock[1]).flops == 0 < simulate(step, step.stock[0]).flops


def test_the_simulation_matches_the_bundled_measurements():
    step = example_step("small-llama")
    runs = [run for run in step.measurements if run.setting.startswith("budget")]
    assert runs
    for run in runs:
        plan = simulate(step, step.stock[float(run.setting.split()[1])])
        assert plan.peak == pytest.approx(run.peak, rel=0.01)


def test_an_unknown_example_lists_the_known():
    with pytest.raises(InvalidProblem, match="choose from gpt2"):
        example_step("../gpt2")
