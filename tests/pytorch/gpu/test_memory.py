"""`memory=` against the real card, and planning when memory runs out."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.peak.catalogue import CARDS
from tests.pytorch.gpu.stand_in import standing_in
from tests.pytorch.training import perceptron, told

pytestmark = pytest.mark.filterwarnings("error::knaplab.PlanWarning")
GB = 10**9


def test_a_cards_name_is_its_memory_and_a_cpu_says_what_it_counts():
    plan = kt.checkpoint(*perceptron(), memory="T4")
    assert plan.device.memory == CARDS["T4"].memory
    assert "counts tensors only: the process takes more" in str(plan)
    with pytest.raises(InvalidProblem, match="T5"):
        kt.checkpoint(*perceptron(), memory="T5")


@pytest.mark.parametrize("card", ["T4"], indirect=True)
def test_a_larger_card_than_the_real_one_is_lowered(card):
    assert "tensors only" not in str(kt.checkpoint(*perceptron(), memory="T4"))
    with told(r"memory= is 85 GB, but this GPU \(Tesla T4\) has 15\.6 GB\. The plan"):
        plan = kt.checkpoint(*perceptron(), memory="H100")
    assert plan.device.memory == pytest.approx(card.capacity, rel=1e-3)


@pytest.mark.parametrize("taker", ["another process", "another model", "a fraction"])
def test_memory_that_is_taken_is_not_planned_for(taker):
    with standing_in("T4", capacity=4 * GB, context=750 * 10**6) as card:
        model, batch = perceptron()
        if taker == "another process":
            card.others = GB
        elif taker == "another model":
            _other = torch.empty(GB, dtype=torch.uint8)
        else:
            torch.cuda.set_per_process_memory_fraction(2.25 / 4)
        with told("of which 3 GB is free for this model"):
            plan = kt.checkpoint(model, batch, memory="4 GB")
    assert plan.device.memory == pytest.approx(3 * GB, rel=1e-3)


@pytest.mark.parametrize(
    ("allocator", "share"),
    [({}, 0.15), ({"expandable": True}, 0.05), ({"backend": "cudaMallocAsync"}, 0.05)],
)
def test_the_reserve_suits_the_allocator(allocator, share):
    with standing_in(**allocator):
        model, batch = perceptron()
        roomy = kt.checkpoint(model, batch, memory=GB)
        memory = (750e6 + roomy.device.tensor_bytes(roomy.peak) - 2e6) / (1 - share)
        tight = kt.checkpoint(model, batch, memory=int(memory))
    assert roomy.device.reserve == 750e6 + share * GB
    assert tight.recompute > 0
    assert "expandable_segments" not in str(roomy)
    assert ("expandable_segments" in str(tight)) == (share > 0.05)


def test_a_peak_above_what_is_free_is_told(card):
    model, batch = perceptron()
    card.leave_free(5e6)
    with told("peak is .* only 5 MB of the GPU is free"):
        kt.checkpoint(model, batch, peak="1 GB")
    assert kt.checkpoint(model, batch, peak="4.5 MB").recompute > 0


def test_a_full_gpu_is_not_blamed_on_the_optimizer(card):
    model, batch = perceptron()
    card.leave_free(1000)
    with pytest.raises(OutOfMemory, match="no room for a trial step of AdamW"):
        kt.checkpoint(model, batch, memory="H100", optimizer=torch.optim.AdamW(model.parameters()))


class Reader(nn.Module):
    """It reads its data, so a trace of it is a real pass. Its logits take 33 MB."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = perceptron(3)[0], nn.Linear(64, 4000)

    def forward(self, rows, labels):
        hidden = self.blocks(rows)
        hidden = hidden / 2 if hidden.abs().max() > 1e6 else hidden
        return functional.cross_entropy(self.head(hidden), labels)


def reader():
    return Reader(), {"rows": torch.randn(2048, 64), "labels": torch.randint(4000, (2048,))}


def test_a_model_that_fits_only_with_chunks_is_planned(card):
    model, batch = reader()
    card.leave_free(25e6)
    plan = kt.checkpoint(model, batch, peak="20 MB")
    assert plan.chunks
    refusals = card.refusals
    model(**batch).backward()
    assert card.refusals == refusals > 0


def test_a_real_pass_that_cannot_fit_is_our_error(card):
    model, batch = reader()
    card.leave_free(5000)
    with pytest.raises(OutOfMemory, match=r"out of memory.*smaller batch"):
        kt.checkpoint(model, batch, peak="20 MB")
