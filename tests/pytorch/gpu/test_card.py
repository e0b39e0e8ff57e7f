"""The stand-in GPU's memory behaves as CUDA's allocator does."""

import pytest

pytest.importorskip("torch")

import torch

from knaplab.pytorch import gpu
from knaplab.pytorch.measuring import peak_of
from tests.pytorch.gpu.stand_in import standing_in

CPU = torch.device("cpu")


def block(size):
    return torch.empty(size, dtype=torch.uint8)


def test_counters_follow_tensors_and_the_cache_keeps_what_they_free(card):
    kept = block(1000)
    block(5120)
    assert gpu.counters(CPU) == (kept.nbytes, 6120)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (1024, 6144)
    assert (card.cached, torch.cuda.memory_reserved()) == (5120, 6144)
    assert torch.cuda.mem_get_info() == (card.capacity - card.context - 6144, card.capacity)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert (card.cached, card.peak, card.calls["empty_cache"]) == (0, 1000, 1)


@pytest.mark.parametrize("memory", [{"others": 6144}, {"context": 6144}, {"fraction": 0.25}])
def test_a_tensor_beyond_the_room_is_refused(memory):
    with standing_in("T4", **{"capacity": 8192, "context": 0} | memory) as card:
        kept = block(2048)
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            block(1)
        assert (card.current, card.refusals) == (kept.nbytes, 1)


def test_the_async_backend_reports_only_rounded_bytes(card):
    card.backend = "cudaMallocAsync"
    assert peak_of(lambda: block(7), CPU) == 512


def test_a_card_leaves_nothing_behind():
    with standing_in(capacity=4096, context=0):
        survivor = block(1024)
    assert not gpu.is_gpu(CPU)
    assert peak_of(lambda: block(10_000), CPU) == 10_000
    with standing_in() as later:
        del survivor
        assert later.current == 0
