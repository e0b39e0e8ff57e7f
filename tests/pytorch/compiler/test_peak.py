"""The limit and the gradients, with real `torch.compile` and real measurements."""

# ruff: noqa: E402
import copy
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.13")

from torch import nn
from torch.utils.checkpoint import checkpoint

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory, PlanWarning
from knaplab.pytorch import measure_peak
from knaplab.pytorch.compiler import within_peak
from knaplab.pytorch.measuring import loss_of


def within(model, peak, backend="aot_eager", **options):
    return kt.compile(model, peak=peak, backend=backend, **options)


def stack(make, count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(make() for _ in range(count)))


def mlp(count=6):
    model = stack(lambda: nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)), count)
    return model, torch.randn(1024, 16)


def results(model, step, *args, **kwargs):
    torch.manual_seed(1)
    loss = loss_of(step(*args, **kwargs))
    loss.backward()
    return [loss, torch.rand(1), *(p.grad for p in model.parameters()), *model.buffers()]


def assert_holds(model, share, *args, backend="aot_eager", options=None, **kwargs):
    """Compile for a share of the eager peak. The very first step must match eager mode."""
    twin, limit = copy.deepcopy(model), int(share * measure_peak(model, *args, **kwargs))
    step = within(model, limit, backend, options=options)
    found = results(model, step, *args, **kwargs)
    torch.testing.assert_close(found, results(twin, twin, *args, **kwargs), rtol=1e-3, atol=1e-3)
    measured = measure_peak(step, *args, **kwargs)
    assert measured <= limit
    (plan,) = step.plans
    assert plan.peak == pytest.approx(measured, rel=0.01 if backend == "aot_eager" else 0.1)
    return plan


def test_measure_peak_counts_what_a_step_allocates():
    weight = torch.zeros(250_000, requires_grad=True)
    # The result of exp, which is also saved, and the gradient.
    assert measure_peak(lambda: weight.exp().sum()) == pytest.approx(2e6, abs=100)
    assert weight.grad is None


def test_measure_peak_leaves_the_model_as_it_was():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(8, 4)
    model(x).sum().backward()

    def state():
        return [torch.get_rng_state(), *model.buffers(), *(p.grad for p in model.parameters())]

    before = copy.deepcopy(state())
    measure_peak(model, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_measure_peak_says_why_it_cannot_measure():
    with pytest.raises(InvalidProblem, match="runs on meta"):
        measure_peak(nn.Linear(2, 2, device="meta"), torch.zeros(2, device="meta"))
    with torch.profiler.profile(), pytest.raises(InvalidProblem, match="already running"):
        measure_peak(nn.Linear(2, 2), torch.zeros(2))


def test_a_gpt2_keeps_its_dropout_masks_and_the_limit():
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(vocab_size=64, n_embd=32, n_layer=3, n_head=2, use_cache=False)
    model, tokens = hf.GPT2LMHeadModel(config).train(), torch.randint(64, (8, 32))
    model.loss_type = "ForCausalLM"
    plan = assert_holds(model, 0.36, tokens, labels=tokens.clone())
    assert plan.flops > 0


def test_a_llama_holds_the_limit_and_attention_has_a_price():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=3, use_cache=False, **sizes)
    tokens = torch.randint(64, (8, 64))
    step = assert_holds(hf.LlamaForCausalLM(config).train(), 0.45, tokens, labels=tokens).step
    attention = step.ops.index("_scaled_dot_product_flash_attention_for_cpu")
    assert step.flops[attention] == 4 * 8 * 64 * 64 * 32


def test_batch_norm_is_recomputed_but_updated_once():
    model = stack(
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()), 8
    )
    assert assert_holds(model, 0.7, torch.randn(16, 8, 16, 16)).rewritten > 0


@pytest.mark.slow
def test_inductor_holds_the_limit_and_replans_with_a_warm_cache():
    def block():
        return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.2), nn.Linear(64, 16))

    x, options = torch.randn(1024, 16), {"fallback_random": True}
    loose = assert_holds(stack(block), 0.9, x, backend="inductor", options=options)
    tight = assert_holds(stack(block), 0.45, x, backend="inductor", options=options)
    assert tight.flops > loose.flops


def test_what_reads_a_mutated_buffer_is_not_recomputed():
    class Drifting(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.register_buffer("shift", torch.ones(16))

        def forward(self, x):
            x = (x + self.shift).sin().cos().sin()
            self.shift += 1
            return super().forward(x)

    assert assert_holds(stack(Drifting), 0.6, torch.randn(1024, 16)).rewritten > 0


def test_the_models_own_checkpoint_is_kept_with_its_dropout():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model = stack(lambda: Checkpointed(nn.Linear(16, 64), nn.Dropout(), nn.Linear(64, 16)), 3)
    assert assert_holds(model, 10, torch.randn(4096, 16)).flops > 0


def test_a_rehearsal_that_runs_over_gets_a_new_plan(monkeypatch):
    """Without workspaces the simulation of a convolution is low, as it can be under inductor."""
    monkeypatch.setattr(within_peak, "Workspaces", lambda: None)
    rehearse, peaks = within_peak._rehearse, []
    monkeypatch.setattr(
        within_peak, "_rehearse", lambda *a: peaks.append(rehearse(*a)) or peaks[-1]
    )
    model = stack(lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()), 16)
    x = torch.randn(16, 8, 16, 16)
    limit = int(0.8 * measure_peak(model, x))
    assert measure_peak(within(model, limit), x) <= limit < peaks[0]


def test_an_impossible_limit_names_one_that_holds():
    model, x = mlp()
    with pytest.raises(OutOfMemory, match=r"within 100 kB.*largest part.*gradients") as caught:
        within(model, "100 kB")(x)
    lowest = int(re.search(r"\(([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    assert 0.99 * lowest < measure_peak(within(model, lowest), x) <= lowest


def test_each_shape_gets_its_own_plan():
    model, x = mlp()
    step = within(model, "1.6 MB")
    assert measure_peak(step, x[:256]) < measure_peak(step, x) <= 1.6e6
    assert [plan.flops > 0 for plan in step.plans] == [False, True]
    with pytest.raises(OutOfMemory):
        step(x.repeat(4, 1))
    with torch.no_grad():
        torch.testing.assert_close(step(x), model(x))
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.warns(PlanWarning, match="3 kinds of input.*kt.checkpoint"),
    ):
        assert measure_peak(step, x[:100]) <= 1.6e6


def test_what_cannot_be_planned_is_refused():
    model, x = mlp(1)

    def broken(x):
        x = model(x)
        torch._dynamo.graph_break()
        return model(x)

    with pytest.raises(InvalidProblem, match="breaks the graph"):
        within(broken, "1 GB")(x)
    with pytest.raises(InvalidProblem, match="not fixed"):
        within(lambda x: model(x)[x[:, 0] > 0].sin(), "1 GB")(x)
    with pytest.raises(InvalidProblem, match="does not let knaplab choose"):
        within(model, "1 GB", "eager")(x)
    with pytest.raises(InvalidProblem, match="dynamic=True"):
        within(model, "1 GB", dynamic=True)
    with pytest.raises(InvalidProblem, match="with a unit"):
        within(model, 0.5)
    with pytest.raises(InvalidProblem, match="either budget="):
        kt.compile(model, 0.3, peak="1 GB")


def test_a_collective_is_saved_and_its_step_is_not_rehearsed(tmp_path):
    from torch.distributed import _functional_collectives as collectives

    model, x = mlp()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD
        step = within(lambda x: model(collectives.all_reduce(x, "sum", group)), "1.8 MB")
        with pytest.warns(PlanWarning, match="cannot be rehearsed"):
            assert measure_peak(step, x) <= 0.85 * 1.8e6
    finally:
        torch.distributed.destroy_process_group()
    (plan,) = step.plans
    assert "wait_tensor" in [plan.step.ops[plan.step.producer[tensor]] for tensor in plan.saved]


@pytest.mark.slow
def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[3] / "docs/planner/peak.md").read_text("utf-8")
    compiling, exploring = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    names = {}
    exec(compiling, names)
    assert names["step"].plans[0].flops > 0
    exec(exploring, names)
    assert names["plan"].peak <= 25e6


def test_a_model_inside_an_eager_one_holds_its_limit_under_autocast():
    (model, x), stem = mlp(), nn.Linear(16, 16)
    model[0].requires_grad_(False)
    step = within(model, "900 kB")

    def gradient(body):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(body(stem(x)).float().sum(), stem.weight)

    torch.testing.assert_close(gradient(step), gradient(model))
    assert step.plans[0].flops > 0
    with torch.autocast("cpu", torch.bfloat16):
        assert measure_peak(step, stem(x).detach().requires_grad_()) <= 900_000


def test_min_takes_the_lowest_peak_that_a_refusal_would_name():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)))
    x = torch.randn(1024, 32)
    lowest = kt.compile(model, peak="min", backend="aot_eager")
    measured = kt.measure_peak(lowest, x)
    assert measured < 0.7 * kt.measure_peak(model, x)
    with pytest.raises(OutOfMemory):
        kt.compile(model, peak=int(0.95 * measured), backend="aot_eager")(x)
