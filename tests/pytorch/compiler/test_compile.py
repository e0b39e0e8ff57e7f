"""`knaplab.pytorch.compile`, through real compilations."""

# ruff: noqa: E402
import copy
import warnings

import pytest

torch = pytest.importorskip("torch", minversion="2.13")

from torch import nn
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

import knaplab
import knaplab.pytorch as kt
from knaplab import PlanWarning
from tests.pytorch.compiler import small_models as small

LAYER = 64 * 16 * 4  # The bytes of one activation of the small MLP.


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def eager_kernels(model, budget, **options):
    return kt.compile(model, budget, backend="aot_eager", **options)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("make", [small.mlp, small.convnet])
def test_the_plan_fits_and_the_step_matches_eager(make, backend):
    model, x = make()
    step = kt.compile(model, 0.4, backend=backend)
    small.assert_matches_eager(model, step, x)
    (plan,) = step.plans
    assert plan.solution.saved and plan.solution.recomputed
    assert small.saved_bytes(model, step, x) == plan.saved_bytes <= plan.budget


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("budget", [0, 0.1, 0.3, 0.5])
@pytest.mark.slow
def test_dropout_uses_the_same_mask_forward_and_backward(backend, budget, recwarn):
    model, x = small.transformer()
    step = kt.compile(model, budget, backend=backend)
    small.assert_keeps_masks(model, step, x)
    (plan,) = step.plans
    random = plan.solution.problem.random
    assert random and set(random) <= set(plan.solution.saved)
    was_warned = any(
        "over its budget" in str(w.message) for w in recwarn if w.category is PlanWarning
    )
    assert was_warned == (small.saved_bytes(model, step, x) > plan.budget)
    if was_warned:
        assert plan.solution.saved == random
    assert was_warned or budget > 0


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.layers, self.noise = small.mlp()[0], noise

    def forward(self, x):
        return self.layers(self.noise(self.layers(x)))


def dropout_under_a_checkpoint(x):
    return checkpoint(lambda y: nn.functional.dropout(y).sin(), x, use_reentrant=False)


def attention_with_dropout(x):
    heads = x.view(2, 2, -1, 16)
    mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
    return mixed.reshape(x.shape)


@pytest.mark.filterwarnings("ignore:This graph saves", "ignore:PyTorch never reached")
@pytest.mark.parametrize("budget", [0, 0.7])
@pytest.mark.parametrize(
    "noise",
    [
        lambda x: x * torch.randn(x.shape),
        lambda x: x * torch.empty(len(x), 1).bernoulli_(0.5),
        lambda x: x[torch.randperm(len(x))],
        lambda x: x * torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x.detach(),)),
        attention_with_dropout,
        dropout_under_a_checkpoint,
    ],
)
def test_other_random_operations_are_not_redrawn(noise, budget):
    model = Noisy(noise)
    small.assert_matches_eager(model, eager_kernels(model, budget), small.mlp()[1])


@pytest.mark.filterwarnings("ignore:This graph saves")
@pytest.mark.parametrize("budget", [0, 0.3, 1])
def test_a_buffer_is_not_read_again_after_it_was_overwritten(budget):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = small.mlp()[0]
            self.register_buffer("steps", torch.ones(16))

        def forward(self, x):
            scale = 100 * self.steps[None].cos()
            self.steps += 1
            return self.layers(x) * scale

    model = Counting()
    small.assert_matches_eager(model, eager_kernels(model, budget), small.mlp()[1])


def test_batch_norm_needs_nothing_saved():
    model, x = small.convnet()
    step = eager_kernels(model, 0)
    small.assert_matches_eager(model, step, x)
    assert small.saved_bytes(model, step, x) == 0


def test_the_budget_holds_where_pytorchs_min_cut_would_save_more_than_the_plan():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), torch.randn(4, 16, 16)
    step = eager_kernels(model, 0.75)
    small.assert_matches_eager(model, step, x)
    assert small.saved_bytes(model, step, x) <= step.plans[0].budget


@pytest.mark.parametrize(
    ("budget", "layers"), [("4 KiB", 1), (2 * LAYER - 1, 1), (2 * LAYER, 2), ("45%", 2), (0, 0)]
)
def test_budgets_as_people_write_them(budget, layers):
    model, x = small.mlp()
    assert small.saved_bytes(model, eager_kernels(model, budget), x) == layers * LAYER


@pytest.mark.parametrize("budget", [-0.1, 1.5, 30.0, "120%", "lots", None, True, float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(knaplab.InvalidProblem, match="budget is"):
        kt.compile(small.mlp()[0], budget)


def test_a_bad_model_or_backend_is_refused():
    with pytest.raises(TypeError, match="model is 'gpt2'"):
        kt.compile("gpt2", 0.3)
    with pytest.raises(knaplab.InvalidProblem, match="backend is 'fast'"):
        kt.compile(small.mlp()[0], 0.3, backend="fast")


def test_two_models_keep_their_own_budgets_and_others_keep_none():
    (first, x), (second, _), (third, _) = small.mlp(), small.mlp(), small.mlp()
    tight, loose = eager_kernels(first, 0.25), eager_kernels(second, 0.45)
    stock = torch.compile(third, backend="aot_eager")
    for _ in range(2):
        assert small.saved_bytes(first, tight, x) == LAYER
        assert small.saved_bytes(second, loose, x) == 2 * LAYER
        assert small.saved_bytes(third, stock, x) == 5 * LAYER
    assert (config.activation_memory_budget, config.activation_memory_budget_solver) == (1, "dp")


def test_every_new_budget_plans_anew_even_past_the_recompile_limit():
    model, x = small.mlp()
    step = torch.compile(model, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for budget, layers in [(0.25, 1), (0.45, 2), (0.1, 0), (1, 5)]:
            step = eager_kernels(step, budget)
            assert small.saved_bytes(model, step, x) == layers * LAYER


def test_a_share_applies_to_each_graph():
    model, x = small.Broken(), small.mlp()[1]
    step = eager_kernels(model, 0.4)
    small.assert_matches_eager(model, step, x)
    assert [plan.saved_bytes for plan in step.plans] == [LAYER, 2 * LAYER]


def test_bytes_are_shared_among_graphs():
    model, x = small.Broken(), small.mlp()[1]
    step = eager_kernels(model, 5 * LAYER)
    with pytest.warns(PlanWarning, match="share the budget of 20.5 kB.*6.14 kB, 14.3 kB"):
        small.assert_matches_eager(model, step, x)
    assert [plan.budget for plan in step.plans] == [LAYER * 3 // 2, LAYER * 7 // 2]
    assert [plan.saved_bytes for plan in step.plans] == [LAYER, 3 * LAYER]


def test_a_graph_that_runs_several_times_counts_each_time():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
                torch._dynamo.graph_break()
            return x

    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(*small.mlp()[0])

        def forward(self, x):
            return super().forward(x)

    model, x = Looping(), small.mlp()[1].requires_grad_()
    step = eager_kernels(model, 6 * LAYER)
    with pytest.warns(PlanWarning, match="8.19 kB for each of 3 runs"):
        small.assert_matches_eager(model, step, x)
    assert {plan.saved_bytes for plan in step.plans} == {2 * LAYER}


def test_planning_in_bytes_leaves_no_trace_on_a_model_that_reads_its_data():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = small.convnet()[0]

        def forward(self, x):
            x = nn.functional.dropout(self.layers(x))
            return x.sin() if x.sum() > 0 else x.cos()

    model, x = Branching(), small.convnet()[1]
    with warnings.catch_warnings(action="ignore"):
        small.assert_matches_eager(model, eager_kernels(model, "16 kB"), x)


def test_a_share_holds_under_dynamic_shapes():
    model, x = small.mlp()
    step = eager_kernels(model, 0.45, dynamic=True)
    for batch in (x, x.repeat(3, 1)):
        small.assert_matches_eager(model, step, batch)
        assert small.saved_bytes(model, step, batch) == 2 * batch.nbytes
    assert len(step.plans) == 1


def test_bytes_hold_for_each_new_shape():
    model, x = small.mlp()
    step = eager_kernels(model, 2 * LAYER)
    for batch in (x, x.repeat(2, 1), x):
        small.assert_matches_eager(model, step, batch)
        assert small.saved_bytes(model, step, batch) == 2 * LAYER
    assert [len(plan.solution.saved) for plan in step.plans] == [2, 1]


def test_bytes_under_dynamic_shapes_warn_once_when_inputs_grow(recwarn):
    model, x = small.mlp()
    step = eager_kernels(model, 2 * LAYER, dynamic=True)
    for batch in (x, x[:40]):
        small.assert_matches_eager(model, step, batch)
    assert not [warning for warning in recwarn if "larger" in str(warning.message)]
    for batch in (x.repeat(2, 1), x.repeat(3, 1)):
        small.assert_matches_eager(model, step, batch)
    assert len([warning for warning in recwarn if "larger" in str(warning.message)]) == 1
    assert len(step.plans) == 1


def test_it_says_when_the_knapsack_was_not_needed():
    model, x = small.mlp()
    step = eager_kernels(model, 0.9)
    with pytest.warns(PlanWarning, match="never reached the knapsack.*That fits"):
        step(x)
    assert step.plans[0].solution is None


def test_it_says_when_the_backend_plans_nothing():
    model, x = small.mlp()
    with pytest.warns(PlanWarning, match="the budget had no effect"):
        kt.compile(model, 0.3, backend="eager")(x)


def test_bytes_hold_where_a_large_embedding_makes_pytorch_ignore_shares():
    model, x = nn.Sequential(nn.Embedding(5000, 16), *small.mlp()[0]), torch.arange(64)
    with pytest.warns(PlanWarning, match="give the budget in bytes"):
        assert small.saved_bytes(model, eager_kernels(model, 0.1), x) == 6 * LAYER
    step = eager_kernels(model, 2 * LAYER)
    small.assert_matches_eager(model, step, x)
    assert 0 < small.saved_bytes(model, step, x) <= 2 * LAYER


def test_the_result_stands_in_for_the_model():
    model, x = small.convnet()
    model.classes = 10
    step = eager_kernels(model, 0.3)
    assert [id(p) for p in step.parameters()] == [id(p) for p in model.parameters()]
    assert step.classes == 10
    step.eval()
    assert not model.training
    with torch.no_grad():
        torch.testing.assert_close(step(x), copy.deepcopy(model)(x))
    assert not step.plans


def test_a_function_can_be_compiled():
    model, x = small.mlp()
    step = eager_kernels(lambda batch: model(batch), LAYER)
    small.assert_matches_eager(model, step, x)
    assert small.saved_bytes(model, step, x) == LAYER
