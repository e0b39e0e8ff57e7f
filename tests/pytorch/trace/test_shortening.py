"""Planning traces one layer of each kind and three pieces, and gets what a whole trace would."""

import ast
import contextlib
import copy
import re

import pytest
import torch
from torch import nn

import knaplab
import knaplab.pytorch as kt
from knaplab.peak.checkpoints import splitting
from knaplab.peak.checkpoints.choices import Chunks, Splits, Tiles
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.pytorch.trace import row_independence
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import block_paths
from knaplab.pytorch.trace.step_planner import StepPlanner
from knaplab.pytorch.trace.traced_pass import TracedPass
from knaplab.pytorch.trace.tracing import preparing, trace_step
from tests.pytorch.training import assert_trains_alike, peak, told


class Layer(nn.Module):
    def __init__(self, dimension=-1, gives_tuple=False):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(32, 256), nn.Softmax(dimension), nn.Linear(256, 32))
        self.gives_tuple = gives_tuple

    def forward(self, x):
        x = x + x.mean(1, keepdim=True)
        x = x + self.mlp(x)
        return (x, None) if self.gives_tuple else x


class LanguageModel(nn.Module):
    def __init__(self, layers, between=lambda x: x):
        super().__init__()
        self.embed, self.layers = nn.Embedding(2000, 32), nn.ModuleList(layers)
        self.head, self.between = nn.Linear(32, 2000), between

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = self.between(layer(x)[0] if layer.gives_tuple else layer(x))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


IDS = torch.arange(1000).reshape(2, 500)


def deep(**options):
    return LanguageModel([Layer(**options) for _ in range(8)])


@pytest.fixture
def passes(monkeypatch):
    """The number of layers that ran in each traced pass."""
    counts, run = [], TracedPass._run
    monkeypatch.setattr(
        TracedPass,
        "_run",
        lambda done, *args: (run(done, *args), counts.append(len(done.recorder.calls))),
    )
    return counts


@pytest.mark.parametrize("gives_tuple", [False, True])
@pytest.mark.parametrize("tiled", [range(8), (0, 5, 7), ()], ids=repr)
def test_a_joined_trace_is_the_trace_of_every_layer_and_piece(
    tiled, gives_tuple, passes, monkeypatch
):
    model, batch = deep(gives_tuple=gives_tuple), Batch.of(IDS)
    paths = block_paths(model, None)
    splits = Splits(Chunks("head", 63, 16), tuple(Tiles(f"layers.{n}", ("mlp",), 8) for n in tiled))
    ours = StepPlanner(model, batch, paths, Loop()).planner(splits)
    assert passes[0] == 8 and max(passes[1:]) <= 3
    monkeypatch.setattr(TracedPass, "_sampling_pieces", lambda _: contextlib.nullcontext())
    real = Planner(trace_step(model, batch, paths, prepare=preparing(model, paths, splits)), Loop())
    for figure in ("peak_without_checkpoints", "peak_with_every_block", "lowest_peak"):
        assert getattr(ours, figure) == getattr(real, figure)
    assert ours.trace.sizes.flops.sum() == real.trace.sizes.flops.sum()
    for kind, elements in real.trace.inputs.items():
        assert elements.total <= ours.trace.inputs[kind].total
    assert ours.trace.inputs["head"] >= real.trace.inputs["head"]


def test_the_whole_model_is_traced_once_and_no_block_is_proved_until_tiles_are_needed(
    passes, monkeypatch
):
    proved, prove = [], row_independence.prove
    monkeypatch.setattr(row_independence, "prove", lambda m, *a: proved.append(m) or prove(m, *a))
    model = deep()
    floor = kt.checkpoint(model, IDS, peak="min").limit
    passes.clear()
    assert kt.checkpoint(model, IDS, peak=floor // 2).chunks
    assert passes.count(8) == 1 and model.head in proved
    assert not any(layer.mlp in proved for layer in model.layers)
    assert kt.checkpoint(model, IDS, peak="min", chunks=True).tiles
    assert [n for n, layer in enumerate(model.layers) if layer.mlp in proved] == [0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: LanguageModel([Layer(1 if n == 5 else -1) for n in range(8)]),
        lambda: LanguageModel([Layer() for _ in range(8)], between=torch.tanh),
    ],
    ids=["one layer mixes rows", "work between the layers"],
)
def test_layers_that_only_look_alike_keep_their_gradients_and_their_limit(make):
    eager = copy.deepcopy(model := make())
    plan = kt.checkpoint(model, IDS, peak="min", chunks=True)
    with told():
        assert_trains_alike(model, eager, IDS)
        assert 0.97 * plan.peak <= peak(model, IDS) <= plan.limit
    tiled = {each.block for each in plan.tiles if "mlp" in each.parts}
    assert tiled and ("layers.5" in tiled) == (model.layers[5].mlp[1].dim == -1)


def test_a_small_gain_counts_while_the_limit_is_unmet(monkeypatch):
    monkeypatch.setattr(splitting, "_LEAST_GAIN", 0.4)
    usual = kt.checkpoint(model := deep(), IDS, peak="min", chunks=True)
    with pytest.raises(knaplab.OutOfMemory) as refusal:
        kt.checkpoint(model, IDS, peak="100 kB", chunks=True)
    lowest = int(re.search(r"\(([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert lowest < usual.limit
    assert kt.checkpoint(model, IDS, peak=lowest, chunks=True).peak <= lowest
    with pytest.raises(knaplab.OutOfMemory):
        kt.checkpoint(model, IDS, peak=lowest - 1, chunks=True)


def test_long_planning_says_what_it_is_doing(monkeypatch, capsys):
    kt.checkpoint(nn.Linear(2, 2), torch.ones(1, 2), peak="min")
    assert "planning" not in capsys.readouterr().err
    seconds = iter(range(10**9))
    monkeypatch.setattr("tqdm.std.time", lambda: next(seconds) / 50)
    kt.checkpoint(deep(), IDS, peak="min", chunks=True)
    assert "knaplab is planning: tracing it with chunks" in capsys.readouterr().err


@pytest.mark.parametrize("limit", [{"peak": "20 MB"}, {"memory": "30 MB"}], ids=repr)
def test_a_plan_draws_its_step(limit, tmp_path):
    plan = kt.checkpoint(deep(), IDS, **limit)
    (total,) = (trace for trace in plan.plot().data if trace.name == "total")
    assert max(total.y) == (plan.device.total(plan.peak) if plan.device else plan.peak)
    knaplab.write(plan, tmp_path / "plan.json")
    stored = kt.apply(deep(), tmp_path / "plan.json")
    assert stored == plan
    with pytest.raises(knaplab.InvalidProblem, match="not the step's timeline"):
        stored.plot()


def test_a_plans_code_says_where_it_came_from():
    model = type('Odd"""\\N', (LanguageModel,), {})([Layer(), Layer()])
    code = kt.checkpoint(model, IDS, peak="min").code()
    about = " ".join(ast.get_docstring(ast.parse(code)).split())
    assert about.startswith(
        f"Activation checkpoints for Odd N, made by knaplab {knaplab.__version__}"
    )
    assert "[2, 500]" in about
