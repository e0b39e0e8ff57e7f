"""Steps that take more than their arguments show: they are predicted, or noticed as they run."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch import Tensor, nn
from torch.nn import functional

import knaplab.pytorch as kt
from knaplab import InvalidProblem
from tests.pytorch.training import assert_trains_alike, peak, perceptron, planned_midway, told

pytestmark = pytest.mark.filterwarnings("error::knaplab.PlanWarning")


class Tagger(nn.Module):
    """Only the rows that ``picks`` selects go through the head."""

    def __init__(self, picks):
        super().__init__()
        self.blocks, self.head, self.picks = perceptron(4)[0], nn.Linear(64, 500), picks

    def forward(self, rows, labels):
        kept = self.picks(labels)
        return functional.cross_entropy(self.head(self.blocks(rows)[kept]), labels[kept])


def labelled(count, ignored):
    labels = torch.full((512,), ignored)
    labels[:count] = 7
    return {"rows": torch.randn(512, 64), "labels": labels}


def test_a_head_that_sees_only_labelled_rows_is_planned_for_all_of_them():
    model = Tagger(lambda labels: labels != -100)
    plan, _ = planned_midway(model, labelled(16, -100))
    assert 0.98 * plan.peak <= peak(model, labelled(512, -100)) <= plan.limit


@pytest.mark.parametrize("is_applied", [False, True])
def test_more_rows_outside_the_blocks_are_told_before_the_backward_pass(is_applied):
    model, full = Tagger(lambda labels: labels > 0), labelled(512, 0)
    plan, plain = planned_midway(model, labelled(16, 0), 0.9)
    if is_applied:
        kt.apply(model, plan)
    outcome = "may not hold" if is_applied else "planned anew.*from the next step on"
    with told(f"'head' is given 32,768 elements, not 1,024.*{outcome}"):
        model(**full)
    assert (peak(model, full) <= plan.limit) != is_applied
    assert_trains_alike(model, plain, full)


def test_more_rows_that_the_limit_has_room_for_are_no_alarm(traces):
    model = Tagger(lambda labels: labels > 0)
    kt.checkpoint(model, labelled(16, 0), peak="50 MB")
    for count in (512, 16, 300, 512):
        model(**labelled(count, 0)).backward()
    assert len(traces) == 1


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.loops = perceptron(8)[0], 1

    def forward(self, rows):
        for block in [*self.blocks] * self.loops:
            rows = block(rows)
        return rows


def test_more_calls_of_the_blocks_are_planned_for():
    model, batch = Looping(), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch)
    model.loops = 3
    with told(r"'blocks\.\*.* is given [\d,]+ elements, not.*planned anew"):
        model(batch)
    assert peak(model, batch) <= plan.limit


def test_a_wider_tensor_inside_a_block_is_noticed():
    class Widening(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.copies = perceptron(1)[0], 1

        def forward(self, rows):
            return self.inner(rows.expand(self.copies, -1, -1)).mean(0)

    model, batch = nn.Sequential(*(Widening() for _ in range(6))), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch, 0.9)
    model[2].copies = 2
    with told(r"'\*\.inner.*planned anew"):
        model(batch)
    assert peak(model, batch) <= plan.limit


def test_a_model_that_raises_leaves_no_hook_on_other_modules():
    model, batch = perceptron()
    planned_midway(model, batch)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(batch[:, :5])
    assert not nn.modules.module._global_forward_hooks


@dataclass
class State:
    rows: Tensor


class Fields(dict):
    rows = property(lambda self: self["rows"])


class Ordered(OrderedDict):
    rows = property(lambda self: self["rows"])


class Slotted:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows


class Nested:
    rows = property(lambda self: self.parts["first"][0].inner[0].rows)

    def __init__(self, rows):
        self.parts = {"first": [SimpleNamespace(inner=(State(rows),))]}


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = perceptron(1)[0]

    def forward(self, state):
        return type(state)(rows=state.rows + self.inner(state.rows + 1))


class Wrapping(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.blocks = kind, nn.Sequential(*(Passing() for _ in range(8)))

    def forward(self, rows):
        return self.blocks(self.kind(rows=rows)).rows


@pytest.mark.parametrize("kind", [State, Fields, Ordered, SimpleNamespace, Slotted, Nested])
@pytest.mark.parametrize("share", [0, 0.4])
def test_blocks_may_pass_their_tensors_in_an_object(kind, share):
    model, batch = Wrapping(kind), torch.randn(512, 64)
    plan, plain = planned_midway(model, batch, share)
    assert 0.98 * plan.peak <= peak(model, batch) <= plan.limit
    assert_trains_alike(model, plain, batch)


class FusedLoss(torch.autograd.Function):
    """Like Liger's preference losses, it takes its gradients with `torch.func`."""

    @staticmethod
    def forward(ctx, rows):
        ctx.slope, value = torch.func.grad_and_value(lambda x: x.tanh().square().sum())(rows)
        return value

    @staticmethod
    def backward(ctx, scale):
        return ctx.slope * scale


def test_a_loss_that_calls_torch_func():
    model, batch = perceptron()
    plan, plain = planned_midway(model, batch, loss=FusedLoss.apply)
    for each in (model, plain):
        each.register_forward_hook(lambda _, __, output: FusedLoss.apply(output))
    assert_trains_alike(model, plain, batch)
    assert peak(model, batch) <= plan.limit


def test_a_block_that_calls_torch_func_gets_no_checkpoint():
    model, batch = perceptron()
    model[2].register_module("scale", scale := nn.Identity())
    scale.forward = lambda rows: rows * FusedLoss.apply(rows)
    plan, plain = kt.checkpoint(model, batch, peak="min"), copy.deepcopy(model)
    kt.apply(plain, None)
    assert [block.checkpoint for block in plan.blocks[1:4]] == [True, False, True]
    assert_trains_alike(model, plain, batch)


def test_a_jagged_batch_is_refused_by_name():
    model, rows = perceptron()
    batch = torch.nested.nested_tensor([rows[:300], rows[300:]], layout=torch.jagged)
    with pytest.raises(InvalidProblem, match=r"nested tensor.*Pad the batch"):
        kt.checkpoint(model, batch, peak="min")
    offsets = torch.tensor([0, 300, 512])
    model.register_forward_pre_hook(
        lambda _, args: torch.nested.nested_tensor_from_jagged(*args, offsets)
    )
    with pytest.raises(InvalidProblem, match="nested tensor"):
        kt.checkpoint(model, rows, peak="min")


def test_8_bit_layers_are_refused_by_name():
    model, batch = perceptron()
    model[1][0] = pytest.importorskip("bitsandbytes").nn.Linear8bitLt(64, 256)
    with pytest.raises(InvalidProblem, match=r"8-bit layers.*load_in_4bit"):
        kt.checkpoint(model, batch, peak="min")


def test_a_stored_plan_learns_the_modules_inputs_from_its_first_step():
    model, batch = Looping(), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch)
    kt.apply(model, replace(plan, signature=plan.signature._replace(inputs={})))
    model(batch).sum().backward()
    model.loops = 3
    with told("is given .* may not hold"):
        model(batch)


class FunctionalTagger(Tagger):
    def forward(self, rows, labels):
        kept = self.picks(labels)
        logits = functional.linear(self.blocks(rows)[kept], self.head.weight)
        return functional.cross_entropy(logits, labels[kept])


@pytest.mark.parametrize("is_applied", [False, True])
def test_more_rows_that_enter_no_module_are_told_in_their_step(is_applied):
    model, full = FunctionalTagger(lambda labels: labels > 0), labelled(512, 0)
    plan, plain = planned_midway(model, labelled(16, 0), 0.9)
    if is_applied:
        kt.apply(model, plan)
    model(**labelled(16, 0)).backward()
    with told("256,000 elements, not.*" + ("may not hold" if is_applied else "planned anew")):
        model(**full).backward()
    assert (peak(model, full) <= plan.limit) != is_applied
    assert_trains_alike(model, plain, full)


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_head_in_the_loss_is_told_in_the_step_where_it_grows(is_applied):
    (model, batch), head, labels = perceptron(4), nn.Linear(64, 500), labelled(16, 0)["labels"]

    def loss(output):
        return functional.cross_entropy(head(output[labels > 0]), labels[labels > 0])

    plan, _ = planned_midway(model, batch, 0.9, loss=loss)
    if is_applied:
        kt.apply(model, plan)
    loss(model(batch)).backward()
    labels[:] = 7
    with told("256,000 elements, not.*" + ("may not hold" if is_applied else "planned anew")):
        for _ in range(3):
            loss(model(batch)).backward()
    measured = kt.measure_peak(lambda: loss(model(batch)), accumulate=True)
    assert (measured <= plan.limit) != is_applied


def test_a_loss_that_the_plan_leaves_out_is_not_counted(traces):
    model, batch = perceptron()
    kt.checkpoint(model, batch, peak="min")
    model(batch).repeat(9, 1).sin().sum().backward()
    assert not traces


@pytest.mark.parametrize("kind", [Slotted, Nested])
def test_a_larger_tensor_in_any_object_is_noticed(kind):
    class Scaling(nn.Linear):
        def forward(self, state):
            return kind(rows=super().forward(state.rows).tanh().sin())

    class Picking(Wrapping):
        def forward(self, rows):
            return super().forward(rows[rows[:, 0] > 0])

    model, batch = Picking(kind), torch.ones(512, 64)
    model.blocks = nn.Sequential(*(Scaling(64, 64) for _ in range(6)))
    batch[400:] = -1
    planned_midway(model, batch, blocks=Scaling)
    with told("is given 32,768 elements, not 25,600|196,608 elements, not 153,600"):
        model(batch.abs())


def test_the_limit_has_room_to_compare_a_large_tensor_of_narrow_rows():
    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, table):
            ctx.save_for_backward(table)
            return rows * table[0]

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0][0], None

    class Looking(nn.Linear):
        def forward(self, rows):
            return Reading.apply(super().forward(rows), rows.detach().repeat(4000, 1))

    model, batch = nn.Sequential(*(Looking(40, 40) for _ in range(3))), torch.randn(8, 40)
    plan = kt.checkpoint(model, batch, peak="min", blocks=Looking)
    assert 1.01 * plan.peak < peak(model, batch) <= plan.limit
