"""Other releases of PyTorch, and CUDA's operators on the meta device."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import knaplab.pytorch as kt
from knaplab.pytorch import costs, measuring
from knaplab.pytorch.private.shape_only import TensorLayout
from tests.support import needs_compiler

aten = torch.ops.aten

CHANGED = """
import torch, knaplab.pytorch as kt
from torch._functorch import partitioners
from tests.pytorch.training import perceptron
torch.__version__ = "2.99.0"
{}
print(kt.checkpoint(*perceptron(2), peak="min").status)
print(kt.compile)
"""


@pytest.mark.parametrize(
    ("change", "last_words"),
    [
        ("", "check your gradients"),
        ("del partitioners.solve_min_cut", "kt.compile cannot run with PyTorch 2.99.0"),
        ("partitioners.min_cut_rematerialization_partition = lambda: None", "no longer calls"),
    ],
)
@pytest.mark.slow
@needs_compiler
@pytest.mark.long
def test_a_newer_release_gets_a_try_and_a_lost_hook_costs_only_its_feature(change, last_words):
    run = subprocess.run(
        [sys.executable, "-c", CHANGED.format(change)], capture_output=True, text=True
    )
    assert run.stdout.startswith("optimal")
    assert last_words in run.stderr
    assert bool(run.returncode) == bool(change)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(64, 192, dtype=torch.bfloat16)

    def forward(self, hidden):
        heads = self.qkv(hidden).unflatten(-1, (3, 1, 64)).permute(2, 0, 3, 1, 4)
        return hidden + self.attend(*heads)[0].squeeze(1)


@pytest.mark.parametrize(
    "attend",
    [
        aten._scaled_dot_product_flash_attention,
        lambda *heads: aten._scaled_dot_product_efficient_attention(*heads, None, True),
        lambda *heads: aten._scaled_dot_product_cudnn_attention(*heads, None, True),
    ],
    ids=["flash", "efficient", "cudnn"],
)
@needs_compiler
def test_each_of_cudas_attention_operators_is_a_costly_item(attend):
    with torch.device("meta"):
        model = nn.Sequential(Attention(attend), Attention(attend))
        x = torch.zeros(2, 1024, 64, dtype=torch.bfloat16)
    (problem,) = kt.capture(model, x, backend="aot_eager").problems
    costs = [
        cost for op, cost in zip(problem.ops, problem.runtime, strict=True) if "attention" in op
    ]
    assert costs == [4 * 2 * 1024 * 1024 * 64] * 2


def test_efficient_attentions_seeds_stay_on_the_host():
    operator = aten._scaled_dot_product_efficient_attention_backward.default
    elsewhere = TensorLayout((), (), 0, torch.long, torch.device("meta"))
    values = costs.zero_arguments(operator, [elsewhere] * 9, {})
    assert [name for name, value in values.items() if value.is_cpu] == [
        "philox_seed",
        "philox_offset",
    ]


def test_a_workspace_that_does_not_fit_is_unknown_and_not_zero():
    huge = TensorLayout((2**60,), (1,), 0, torch.uint8, torch.device("cpu"))
    assert costs.peak_on_zeros(aten.neg.default, [huge], {}, huge.device) is None


@pytest.mark.parametrize(
    ("backend", "requested", "peak"), [("native", (100, 107), 7), ("cudaMallocAsync", (0, 0), 512)]
)
def test_a_gpus_peak_is_the_bytes_requested_if_they_are_reported(
    monkeypatch, backend, requested, peak
):
    stats = {
        name: {"all": {"current": current, "peak": most}}
        for name, (current, most) in {
            "requested_bytes": requested,
            "allocated_bytes": (512, 1024),
        }.items()
    }
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: stats)
    assert measuring.peak_of(lambda: None, torch.device("cuda")) == peak


def test_a_gpus_time_waits_for_it(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: events.append("wait"))
    measuring.seconds_of(lambda: events.append("run"), torch.device("cuda"))
    assert events == ["wait", "run", "wait"]


def test_products_with_an_out_dtype_have_flops_and_no_formula_raises():
    a, b, c = torch.ones(2, 3), torch.ones(3, 5), torch.ones(2, 5)
    calls = {
        aten.mm.dtype: (a, b),
        aten.addmm.dtype_out: (c, a, b),
        aten.bmm.dtype: (a[None], b[None]),
        aten.baddbmm.dtype: (c[None], a[None], b[None]),
    }
    for operator, args in calls.items():
        assert costs.flops_of(operator, (*args, torch.float32), {}, c) == 2 * 2 * 3 * 5
    assert costs.flops_of(aten.mm.default, (a, a), {}, c) == 0
