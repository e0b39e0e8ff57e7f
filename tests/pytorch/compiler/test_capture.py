"""`knaplab.pytorch.capture`, against what PyTorch really hands its solver."""

# ruff: noqa: E402
import contextlib
import copy
import warnings
from unittest import mock

import pytest

torch = pytest.importorskip("torch", minversion="2.13")

from torch import nn
from torch._functorch import config, partitioners
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import knaplab
import knaplab.pytorch as kt
from knaplab import PlanWarning
from knaplab.pytorch.measuring import loss_of
from knaplab.ui import PeakPanel, RacePanel, TradeoffPanel
from tests.pytorch.compiler import small_models as small
from tests.ui.panels import page


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def capture(model, *args, **kwargs):
    return kt.capture(model, *args, backend="aot_eager", **kwargs)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("make", [small.transformer, small.convnet])
def test_the_items_are_those_that_pytorch_offers(make, backend):
    model, x = make()
    (problem,) = kt.capture(model, x, backend=backend).problems

    def knapsack_calls(share):
        torch.compiler.reset()
        name = "_optimize_runtime_with_given_memory"
        spy = mock.patch.object(partitioners, name, wraps=getattr(partitioners, name))
        with spy as solver, config.patch(activation_memory_budget=share):
            torch.compile(model, backend=backend)(x)
        return [call.args for call in solver.call_args_list]

    ((_, shares, runtimes, _, _, nodes),) = knapsack_calls(problem.knapsack_used_up_to - 0.001)
    offered = len(nodes)
    assert problem.names[:offered] == tuple(node.name for node in nodes)
    assert problem.runtime[:offered].tolist() == runtimes
    assert problem.memory[:offered] / problem.full_memory == pytest.approx(shares)
    assert set(range(offered, len(problem))) <= set(problem.random)
    assert not knapsack_calls(min(problem.knapsack_used_up_to + 0.001, 1))


@pytest.mark.parametrize("budget", [0.3, 4000])
def test_a_compilation_solves_the_captured_problem(budget):
    model, x = small.transformer()
    (captured,) = capture(model, x).problems
    step = kt.compile(model, budget, backend="aot_eager")
    step(x)
    solved = step.plans[0].solution.problem
    assert solved.memory.tolist() == captured.memory.tolist()
    assert solved.runtime.tolist() == captured.runtime.tolist()
    assert (solved.random, solved.full_memory) == (captured.random, captured.full_memory)


@pytest.mark.parametrize(
    ("backend", "op", "sizes"),
    [
        ("aot_eager", "aten.native_dropout.default", [1280, 1280]),
        ("aot_eager_decomp_partition", "aten.gt.Scalar", [256, 256]),
        ("inductor", "prims.inductor_seeds.default", [16]),
    ],
)
def test_each_backend_has_its_own_random_items(backend, op, sizes):
    (problem,) = kt.capture(*small.transformer(), backend=backend).problems
    assert {problem.ops[item] for item in problem.random} == {op}
    assert [problem.memory[item] for item in problem.random] == sizes
    assert problem.about["backend"] == backend


@pytest.mark.parametrize("decorate", [lambda f: f, lambda f: lambda *args, **kw: f(*args, **kw)])
def test_items_have_bytes_flops_operations_and_module_paths(decorate):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"deep": nn.ModuleList([small.mlp(depth=2)[0]])})

        @decorate
        def forward(self, *, batch):
            return self.parts["deep"][0](batch)

    (problem,) = capture(Nested(), batch=small.mlp()[1]).problems
    assert problem.memory.tolist() == [64 * 16 * 4] * 2
    assert problem.runtime.tolist() == [2 * 64 * 16 * 16] * 2
    assert problem.ops == ("aten.addmm.default",) * 2
    assert problem.modules == ("parts.deep.0.0", "parts.deep.0.2")
    assert problem.about["inputs"] == "batch [64, 16]"
    assert problem.about["precision"] == "float32"


class Stateful(nn.Module):
    def __init__(self, reads_data):
        super().__init__()
        self.layers, self.reads_data, self.steps = small.convnet()[0], reads_data, 0

    def forward(self, x):
        self.steps += 1
        self.last = nn.functional.dropout(self.layers(x.mul_(2)))
        return self.layers(self.last) if self.reads_data and self.last.sum() > 0 else self.last


@pytest.mark.parametrize("reads_data", [False, True])
@pytest.mark.parametrize("as_function", [False, True])
def test_nothing_is_changed(reads_data, as_function):
    model, x = Stateful(reads_data), small.convnet()[1]
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)

    def state():
        tensors = x, torch.get_rng_state(), model.state_dict(), [p.grad for p in model.parameters()]
        return copy.deepcopy(tensors), list(map(id, model.parameters())), config.get_config_copy()

    before = state()
    found = capture((lambda batch: model(batch)) if as_function else model, x)
    after = state()
    assert len(found.problems) == 1 + reads_data
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]
    assert model.steps == 0 and not hasattr(model, "last")


def test_a_capture_does_not_make_a_later_compilation_dynamic():
    model, x = small.mlp()
    capture(model, x[:7])
    inputs = []
    torch.compile(model, backend=lambda graph, given: inputs.extend(given) or graph)(x)
    assert inputs and all(isinstance(value, torch.Tensor) for value in inputs)


def test_a_meta_model_gives_the_problem_of_a_real_one_with_ties_kept():
    def tied():
        model, x = small.mlp()
        model[2].weight = model[0].weight
        return model, x

    with torch.device("meta"):
        model, x = tied()
    assert capture(model, x).problems == capture(*tied()).problems
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_terabyte_model_needs_no_memory():
    with torch.device("meta"):
        model, x = small.mlp(width=500_000)
    assert capture(model, x).problems[0].runtime[0] == 2 * 64 * 500_000**2


def test_a_meta_model_that_reads_its_data_gets_advice():
    with torch.device("meta"):
        model, x = Stateful(reads_data=True), small.convnet()[1]
    with pytest.raises(knaplab.InvalidProblem, match="on a real device"):
        capture(model, x)


def test_each_graph_is_a_problem():
    assert [len(p) for p in capture(small.Broken(), small.mlp()[1]).problems] == [2, 4]


def test_attention_priced_at_one_flop_is_reported_and_is_not_random():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    is_priced = torch.__version__ >= "2.15"
    warning = pytest.warns(PlanWarning, match=r"prices aten._scaled_dot_product.* at 1 FLOP")
    with contextlib.nullcontext() if is_priced else warning:
        found = capture(layer, torch.randn(2, 8, 16))
    assert len(found.unpriced_ops) == (0 if is_priced else 1)
    assert found.problems[0].random == ()


def test_a_model_with_nothing_to_train_is_refused():
    model, x = small.mlp()
    with pytest.raises(knaplab.InvalidProblem, match="no graph with a backward pass"):
        capture(model.requires_grad_(False), x)


def test_a_mistake_in_the_inputs_shows_and_the_model_is_restored():
    model, x = small.mlp()
    with pytest.raises(RuntimeError, match=r"same reduction dim|cannot be multiplied"):
        capture(model, x[:, :3])
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@pytest.mark.slow
def test_a_recipe_with_a_hugging_face_output_gives_the_bundled_problem():
    pytest.importorskip("transformers")
    from knaplab.pytorch import building

    model, inputs = building.RECIPES["resnet50"].build()
    (problem,) = kt.capture(model, **inputs, backend=building.BACKEND).problems
    bundled = knaplab.example("resnet50")
    assert problem.memory.tolist() == bundled.memory.tolist()
    assert problem.runtime.tolist() == bundled.runtime.tolist()
    assert (problem.modules, problem.full_memory) == (bundled.modules, bundled.full_memory)


def test_loss_of_prefers_the_outputs_own_loss():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert loss_of({"logits": x, "loss": x.prod()}) == 2
    assert loss_of((x, [x * 2, torch.ones(3)], None)) == 9
    with pytest.raises(knaplab.InvalidProblem, match="needs a gradient"):
        loss_of(x.detach())


def attending(dropout):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True), torch.randn(2, 96, 32)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_gpus_attention_is_one_priced_item(dropout):
    with warnings.catch_warnings(action="error", category=PlanWarning):
        found = capture(*attending(dropout), kernels="cuda")
    (problem,), (step,) = found.problems, found.steps
    assert step.parameter_bytes == step.gradient_bytes
    (item,) = (n for n, op in enumerate(problem.ops) if "efficient_attention" in op)
    assert problem.runtime[item] == 2 * 2 * 2 * 96 * 96 * 32
    assert (item in problem.random) == bool(dropout)
    assert problem.memory.max() < 2 * 2 * 96 * 96 * 4  # The scores.
    assert (problem.about["kernels"], problem.warning) == ("cuda", "")


def test_the_cpus_attention_keeps_its_warning_wherever_it_is_shown(tmp_path):
    with pytest.warns(PlanWarning, match="CPU's kernels"):
        found = capture(*attending(0))
    knaplab.write(found.problems[0], tmp_path / "problem.json")
    problem = knaplab.read(tmp_path / "problem.json")
    results = knaplab.race(problem, "core")
    for shown in (problem, knaplab.solve(problem), knaplab.frontier(problem), results, found.steps):
        assert "CPU's kernels" in repr(shown)
    for panel in (TradeoffPanel(problem), RacePanel(problem), PeakPanel(found.steps[0])):
        assert "s kernels" in page(panel)


def test_several_graphs_are_pointed_out():
    with pytest.warns(PlanWarning, match=r"2 graphs, so any one problem is only a part"):
        capture(small.Broken(), torch.randn(64, 16))


def test_unknown_kernels_are_refused():
    with pytest.raises(knaplab.InvalidProblem, match="kernels is 'mps': give 'cpu' or 'cuda'"):
        capture(*small.mlp(), kernels="mps")


def gpus_operators(attend, shape=(2, 4, 128, 16)):
    query = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    return " ".join(capture(lambda q: attend(q, q, q).sin(), query, kernels="cuda").steps[0].ops)


def under(backend):
    def attend(*tensors):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*tensors)

    return attend


def test_a_gpu_has_no_fused_kernel_for_three_dimensions_or_when_it_is_turned_off():
    assert "flash" in gpus_operators(torch.ops.aten.scaled_dot_product_attention.default)
    assert "softmax" in gpus_operators(functional.scaled_dot_product_attention, (8, 128, 16))
    assert "softmax" in gpus_operators(under(SDPBackend.MATH))
    with pytest.raises(knaplab.InvalidProblem, match="sdpa_kernel"):
        gpus_operators(under(SDPBackend.EFFICIENT_ATTENTION))
