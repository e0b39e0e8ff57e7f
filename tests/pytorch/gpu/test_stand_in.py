"""The stand-in GPU runs CUDA's operators, and they compute what the CPU's do."""

import threading
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pytorch.gpu.by_address import launch
from tests.pytorch.gpu.stand_in import standing_in

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def attended(dtype, groups, is_masked, dropout=0.0):
    torch.manual_seed(0)
    heads = [torch.randn(2, n, 21, 8).to(dtype).requires_grad_() for n in (4, groups, groups)]
    mask = (torch.rand(2, 1, 21, 21) < 0.7) if is_masked else None
    result = F.scaled_dot_product_attention(
        *heads, mask, dropout, is_causal=not is_masked, enable_gqa=groups < 4
    )
    return heads, result, torch.autograd.grad(result, heads, torch.ones_like(result))


@pytest.mark.parametrize(
    ("name", "dtype", "groups", "is_masked", "kernel"),
    [
        ("T4", HALF, 4, True, "efficient"),
        ("T4", HALF, 2, False, None),
        ("T4", BRAIN, 4, False, None),
        ("H100", BRAIN, 4, True, "cudnn"),
        ("H100", HALF, 2, False, "cudnn"),
        ("H100", SINGLE, 4, False, "efficient"),
        ("H100", SINGLE, 2, False, None),
    ],
)
def test_each_card_has_its_attention_kernel(name, dtype, groups, is_masked, kernel):
    expected = attended(dtype, groups, is_masked)
    with standing_in(name), Seen() as seen:
        found = attended(dtype, groups, is_masked)
    fused = [each.split("_")[4] for each in seen.names if each.startswith("_scaled")]
    assert fused == [kernel] * 2 * bool(kernel)
    rounding = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding)


def test_flash_attention_drops_the_same_weights_in_both_passes(card):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        (*_, value), result, (*_, of_value) = attended(HALF, 2, False, dropout=0.5)
    assert "Flash" in result.grad_fn.name()
    # Attention is linear in the values.
    total = (value.float() * of_value).sum().item()
    assert total == pytest.approx(result.float().sum().item(), abs=0.1)
    assert not torch.allclose(result, attended(HALF, 2, False)[1], atol=0.1)


def test_a_fused_kernel_takes_no_memory_beyond_its_results(card):
    query = torch.ones(1, 1, 512, 8, dtype=BRAIN)
    F.scaled_dot_product_attention(query, query, query)
    assert card.peak == 2 * query.nbytes + 512 * 4 + 2 * 8


def test_autocast_and_dropout_follow_cudas_rules(card):
    half = torch.ones(1000, 4, dtype=HALF, requires_grad=True)
    with torch.autocast("cpu", HALF):
        wide = [half.pow(2), half.sum(), half.softmax(-1), F.layer_norm(half, [4])]
        narrow = [half.softmax(-1, dtype=HALF), half.float().mv(half[0]), half.trace()]
    assert [each.dtype for each in wide + narrow] == [SINGLE] * 4 + [HALF] * 3
    assert F.dropout(half).grad_fn._saved_result1.dtype == torch.bool


def test_a_product_can_give_float32_and_takes_a_workspace_in_each_thread():
    with standing_in(workspace=10**6) as card:
        row = torch.tensor([[2048, 1]], dtype=HALF, requires_grad=True)
        ones, total = torch.ones(2, 1, dtype=HALF), torch.full((1, 1), 2.0)
        torch.addmm(total, row.detach(), ones, out_dtype=SINGLE, out=total)
        assert (total.item(), card.current // 10**6) == (2051, 1)
        (row @ ones).backward()
        assert card.current // 10**6 == 2


def test_a_kernel_writes_through_an_address_unseen(card):
    whole = torch.zeros(2, 3)
    column = whole[:, 1]
    with Seen() as seen:
        launch(torch.Tensor.add_, column, 5)
    assert (whole.tolist(), whole._version, seen.names) == ([[0, 5, 0]] * 2, 0, [])


@pytest.mark.parametrize("is_threaded", [True, False])
def test_the_backward_pass_has_its_own_thread_and_pytorchs_state(card, is_threaded):
    leaf, found = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _: found.append((threading.get_ident(), is_autocast())))
    is_autocast = partial(torch.is_autocast_enabled, "cpu")
    with torch.autograd.set_multithreading_enabled(is_threaded), torch.autocast("cpu"):
        (2 * leaf).backward()
    ((thread, was_autocast),) = found
    assert (thread != threading.get_ident(), was_autocast) == (is_threaded, True)
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.ones(1).backward()


def test_the_cpus_operators_come_back():
    with standing_in():
        pass
    half = torch.ones(1, 1, 8, 8, dtype=BRAIN)
    with Seen() as seen, torch.autocast("cpu"):
        assert F.scaled_dot_product_attention(half, half, half).exp().dtype == BRAIN
    assert "_scaled_dot_product_flash_attention_for_cpu" in seen.names
