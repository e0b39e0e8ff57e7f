"""A checkpointed model has the plain model's gradients, or raises an error that names the block."""

import copy
import gc
import itertools
import random
import subprocess
import sys
import threading
import warnings
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.runtime.patch import ModelLock, Patch
from knaplab.pytorch.runtime.recompute import Checkpoint
from knaplab.pytorch.runtime.sketches import Sketches
from knaplab.pytorch.small_models import build
from tests.pytorch.training import peak, perceptron, planned_midway

pytestmark = pytest.mark.filterwarnings("ignore:.*(planned anew|may not hold)")
HIDDEN = {"calls": 0}
HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


@habit
def own_generator(block, hidden):
    return hidden * torch.rand(hidden.shape, generator=block.generator)


@habit
def pythons_random(block, hidden):
    return hidden * (1 + random.gauss(0, 0.3))


@habit
def own_pythons_random(block, hidden):
    return hidden * (1 + block.random.random())


@habit
def numpys_random(block, hidden):
    return hidden * (1 + float(np.random.normal(0, 0.3)))


@habit
def own_numpy_generator(block, hidden):
    return hidden * (1 + float(block.numpy.random()))


@habit
def counter(block, hidden):
    block.count += 1
    return hidden * (1 + block.count / 10)


@habit
def counter_in_an_object(block, hidden):
    block.options.count += 1
    return hidden * (1 + block.options.count / 10)


@habit
def counter_in_a_buffer(block, hidden):
    block.steps += 1
    return hidden * (1 + block.steps / 10)


@habit
def running_average(block, hidden):
    block.average = 0.5 * block.average + 0.5 * hidden.detach().mean(0)
    return hidden * (1 + block.average)


@habit
def flag(block, hidden):
    return hidden.sin() if block.is_on else hidden.cos()


@habit
def auxiliary_loss(block, hidden):
    block.losses.append(hidden.square().mean())
    return hidden


@habit
def dropout(block, hidden):
    return block.dropout(hidden)


@habit
def batch_norm(block, hidden):
    return block.norm(hidden)


@habit
def rrelu(block, hidden):
    return block.rrelu(hidden)


@habit
def own_checkpoint(block, hidden):
    return checkpoint(nn.functional.dropout, hidden.tanh(), use_reentrant=False)


def global_counter(block, hidden):
    HIDDEN["calls"] += 1
    return hidden * (1 + HIDDEN["calls"] / 10)


class Block(nn.Module):
    def __init__(self, inside, last=(), seed=0):
        super().__init__()
        self.inside, self.last = inside, last
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)
        self.dropout, self.norm, self.rrelu = nn.Dropout(0.3), nn.BatchNorm1d(32), nn.RReLU()
        self.generator = torch.Generator().manual_seed(seed)
        self.random, self.numpy = random.Random(seed), np.random.default_rng(seed)
        self.count, self.is_on, self.losses, self.average = 0, True, [], torch.zeros(32)
        self.options = SimpleNamespace(count=0)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, hidden):
        hidden = self.up(hidden)
        for each in self.inside:
            hidden = each(self, hidden)
        hidden = self.down(hidden.tanh().tanh())
        for each in self.last:
            hidden = each(self, hidden)
        return hidden


def stack(inside, last=()):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(inside, last, n) for n in range(3))), torch.randn(512, 32)


def everywhere(model, batch, *, selective=False, **options):
    """A plan with a checkpoint on every block."""
    plan = kt.checkpoint(copy.deepcopy(model), batch, peak="1 GB", **options)
    saved = ("up:addmm",) if selective else ()
    blocks = tuple(block._replace(checkpoint=True, saved=saved) for block in plan.blocks)
    return replace(plan, blocks=blocks)


def exported(model, plan, **options):
    names = {}
    exec(plan.code(), names)
    names["apply"](model, **options)
    return names


def history(model, batch, steps=5, passes=1, between=lambda model: None):
    """All that a few steps leave behind."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    blocks, seen = [m for m in model.modules() if isinstance(m, Block)], []
    for _ in range(steps):
        model.zero_grad(), model.train()
        loss = sum(model(batch * (1 + n)).square().mean() for n in range(passes))
        loss = loss + sum(each for block in blocks for each in block.losses)
        between(model)
        loss.backward()
        seen.append([p.grad for p in model.parameters() if p.grad is not None])
        for block in blocks:
            seen.append([block.count, block.options.count, len(block.losses), block.average])
            seen.append([block.generator.get_state(), block.random.random(), block.numpy.random()])
            block.losses.clear()
    return seen, model.state_dict(), torch.rand(1), random.random(), np.random.random()


def switch(model):
    for block in model:
        block.is_on = not block.is_on


@pytest.mark.parametrize("way", ["full", "selective", "exported"])
@pytest.mark.parametrize("name", HABITS)
def test_a_blocks_state_is_replayed_and_changes_once(name, way):
    model, batch = stack([HABITS[name]], [HABITS[name]])
    plain, plan = copy.deepcopy(model), everywhere(model, batch, selective=way != "full")
    exported(model, plan) if way == "exported" else kt.apply(model, plan)
    run = partial(history, batch=batch, between=switch)
    torch.testing.assert_close(run(model), run(plain))


@pytest.mark.parametrize("seed", range(30))
def test_random_compositions_of_habits(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)

    def some(most):
        return chance.choices(list(HABITS.values()), k=chance.randint(0, most))

    blocks = [Block(some(4), some(1), n) for n in range(chance.randint(2, 4))]
    model = nn.Sequential(*blocks, *chance.sample(blocks, chance.randint(0, 1)))
    batch, passes = torch.randn(512, 32), chance.randint(1, 2)
    plain = copy.deepcopy(model)
    if seed % 2:
        exported(model, everywhere(model, batch, selective=chance.random() < 0.5))
    else:
        plan, _ = planned_midway(model, batch, chance.random() / 2, passes=passes)
        assert any(block.checkpoint for block in plan.blocks)
    between = chance.choice([switch, nn.Module.eval, lambda _: torch.manual_seed(5)])
    run = partial(history, batch=batch, passes=passes, between=between)
    torch.testing.assert_close(run(model), run(plain))


def test_a_list_argument_that_grows():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

        def forward(self, features):
            features.append(self.layer(sum(features) / len(features)))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Dense() for _ in range(4))

        def forward(self, hidden):
            features = [hidden]
            for block in self.blocks:
                block(features)
            return torch.cat(features)

    model, batch = Net(), torch.randn(512, 32)
    plan, plain = planned_midway(model, batch, 0)
    assert peak(model, batch) <= plan.limit < peak(plain, batch)
    torch.testing.assert_close(history(model, batch), history(plain, batch))


@pytest.mark.parametrize("kind", ["two adapters", "adapters off", "aLoRA"])
@pytest.mark.slow
@pytest.mark.long
def test_peft(kind):
    import peft

    model, batch = build("Llama", width=64, batch=2, tokens=64, layers=3)
    options = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    if kind == "aLoRA":
        batch["input_ids"][:, 20:22] = torch.tensor([7, 8])
        options["alora_invocation_tokens"] = [7, 8]
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    model.add_adapter("other", peft.LoraConfig(**options))
    plan, plain = planned_midway(model, batch, 0)
    assert any(block.checkpoint for block in plan.blocks)

    def gradients(model):
        model.zero_grad(), model.set_adapter("default")
        loss = model(**batch).loss
        if kind == "two adapters":
            model.set_adapter("other")
            loss = loss + model(**batch).loss
            model.requires_grad_(True)
        if kind == "adapters off":
            with model.disable_adapter():
                model.requires_grad_(True)
                loss.backward()
        else:
            loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    for _ in range(4):
        found = gradients(model)
        assert any(each.any() for each in found.values())
        torch.testing.assert_close(found, gradients(plain))


@pytest.mark.parametrize("way", ["apply", "exported"])
def test_state_that_cannot_be_replayed_is_an_error_that_names_the_block(way):
    model, batch = stack([global_counter])
    plan, error = everywhere(model, batch), kt.RecomputeError
    if way == "apply":
        kt.apply(model, plan)
    else:
        error = exported(model, plan)["RecomputeError"]
    with pytest.raises(error, match=r"block '2'.*other values.*global variables"):
        model(batch).sum().backward()


def test_a_later_step_is_compared_now_and_then():
    def late(block, hidden):
        return global_counter(block, hidden) if block.count else hidden

    model, batch = stack([late])
    kt.apply(model, everywhere(model, batch), verify_every=7)
    history(model, batch, steps=5)
    model[1].count = 1
    history(model, batch, steps=1)
    with pytest.raises(kt.RecomputeError, match="block '1'"):
        history(model, batch, steps=1)


def test_rounding_that_differs_from_run_to_run_is_tolerated():
    def unrepeatable(block, hidden):
        return hidden * (1 + 2e-7 * random.SystemRandom().choice([-1, 0, 1]))

    model, batch = stack([unrepeatable])
    plain = copy.deepcopy(model)
    kt.apply(model, everywhere(model, batch), verify_every=1)
    torch.testing.assert_close(history(model, batch), history(plain, batch))


def test_a_recomputation_that_saves_fewer_tensors_is_an_error():
    calls = itertools.count()

    class Fickle(nn.Linear):
        def forward(self, hidden):
            return hidden.sin() if next(calls) else hidden.sin().cos()

    block = Fickle(4, 4)
    Patch(block, Checkpoint("block", (), (), ModelLock()))
    with pytest.raises(kt.RecomputeError, match="saved 1 tensors instead of 2"):
        block(torch.ones(4, requires_grad=True)).sum().backward()


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model, batch = stack([])
    kt.apply(model, everywhere(model, batch), verify_every=0)
    with pytest.raises(kt.RecomputeError, match=r"block '1'.*up\.weight was changed in place"):
        history(model, batch, between=lambda model: nn.init.normal_(model[1].up.weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Llama", "ResNet"])
def test_compared_steps_keep_the_limit(name, dtype):
    model, batch = build(name, width=64, batch=2, tokens=96, layers=4)
    batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.items()}
    plan = kt.checkpoint(model.to(dtype), batch, peak="min", verify_every=1)
    assert peak(model, batch) <= plan.limit


@pytest.mark.parametrize("selective", [False, True])
def test_no_tensor_waits_for_the_garbage_collector(selective):
    model, batch = stack(list(HABITS.values())[:-1])
    kt.apply(model, everywhere(model, batch, selective=selective))
    history(model, batch, steps=1)
    while gc.collect():  # An earlier test's compiled code takes several rounds to free.
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        history(model, batch)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("selective", [False, True])
def test_second_backward_passes(selective):
    def gradients(model):
        torch.manual_seed(1)
        inputs = batch.clone().requires_grad_()
        output = model(inputs)
        output.sum().backward(retain_graph=True)
        (slope,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        (slope.square().sum() + output.mean()).backward()
        return [inputs.grad, *(p.grad for p in model.parameters() if p.grad is not None)]

    model, batch = stack([dropout, counter, own_generator])
    plain = copy.deepcopy(model)
    kt.apply(model, everywhere(model, batch, selective=selective))
    with pytest.warns(UserWarning, match="keeps its graph"):
        torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("way", ["apply", "exported"])
@pytest.mark.parametrize("name", ["counter", "own_generator", "pythons_random", "batch_norm"])
@pytest.mark.slow
def test_habits_under_torch_compile(name, way):
    torch.compiler.reset()
    model, batch = stack([HABITS[name]])
    plain, plan = copy.deepcopy(model), everywhere(model, batch)
    exported(model, plan) if way == "exported" else kt.apply(model, plan)
    for each in (model, plain):
        each.compile(backend="aot_eager")
    torch.testing.assert_close(history(model, batch, 2), history(plain, batch, 2))


def test_a_model_that_takes_gradients_in_its_forward_pass():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = perceptron(inside=nn.Tanh)[0]

        def forward(self, places):
            places = places.detach().requires_grad_()
            return torch.autograd.grad(self.energy(places).sum(), places, create_graph=True)[0]

    model, batch = Forces(), torch.randn(512, 64)
    plan, plain = planned_midway(model, batch, 0)
    assert peak(model, batch) <= plan.limit
    torch.testing.assert_close(history(model, batch), history(plain, batch))


def test_two_threads_step_one_model_under_a_selective_plan():
    model, batch = stack([flag])
    plain, found = copy.deepcopy(model), []
    kt.apply(model, everywhere(model, batch, selective=True))

    def gradients(model, scale):
        weights = [block.up.weight for block in model]
        return torch.autograd.grad(model(scale * batch).square().sum(), weights)

    def work(scale):
        found.extend((scale, gradients(model, scale)) for _ in range(40))

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(found) == 80
    for scale, each in found:
        torch.testing.assert_close(each, gradients(plain, scale))


def test_exported_code_has_the_plan_first_and_passes_a_linter(tmp_path):
    model, batch = stack([batch_norm])
    code = everywhere(model, batch, selective=True).code()
    assert "'up:addmm'" in "".join(code.splitlines()[:50])
    (tmp_path / "plan.py").write_text(code)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--line-length=100"]
    subprocess.run([*command, "--select=E,F,W", "--no-cache", tmp_path / "plan.py"], check=True)


def test_a_rare_write_through_data_to_a_large_buffer_is_an_error():
    class Restarts(nn.Linear):
        def __init__(self):
            super().__init__(64, 64)
            self.register_buffer("codes", torch.randn(64, 64))
            self.calls = 0

        def forward(self, rows):
            result = (super().forward(rows).tanh() + self.codes[0]).sin().sin()
            self.calls += 1
            if self.calls == 6:
                self.codes.data[:16] = 0
            return result

    model, batch = nn.Sequential(*(Restarts() for _ in range(4))), torch.randn(2048, 64)
    kt.checkpoint(model, batch, peak="min", blocks=Restarts)
    for _ in range(5):
        model(batch).sum().backward()
    with pytest.raises(kt.RecomputeError, match=r"other values.*through \.data"):
        model(batch).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", ["all by a tenth", "one column", "one element", "two rows swap"])
def test_a_global_that_changes_after_a_warm_up_is_caught_in_that_step(change, dtype):
    def late(block, hidden):
        return (hidden * factors)[order]

    factors, order = torch.ones(512, 32, dtype=dtype), torch.arange(512)
    model, batch = stack([late])
    model, batch = model.to(dtype), batch.to(dtype)
    kt.apply(model, everywhere(model, batch))
    for _ in range(6):
        model(batch).sum().backward()
    loss, factors = model(batch).sum(), factors.clone()
    if change == "two rows swap":
        order = torch.cat([order[:2].flip(0), order[2:]])
    else:
        place = {"all by a tenth": ..., "one column": (..., 5), "one element": (300, 5)}[change]
        factors[place] *= 1.1 if place is ... else 50
    with pytest.raises(kt.RecomputeError, match="other values"):
        loss.backward()


@pytest.mark.parametrize("place", [(..., 9), 0, 77, -2, -1], ids=str)
@pytest.mark.parametrize("width", [16, 64, 512, 1000])
@pytest.mark.parametrize("turn", [0, 3, 31])
def test_the_stripes_of_a_large_tensor_cross_every_column_and_row(place, width, turn):
    first, second, third = (Sketches(turn) for _ in range(3))
    values = torch.randn(2**19 // width, width)
    first.add(values), second.add(values.clone())
    values[place] *= 2
    third.add(values)
    assert first.difference(second) == (0, True)
    assert not first.difference(third).is_rounding


@pytest.mark.parametrize("when", ["both passes", "forward", "backward"])
def test_a_selective_plan_under_a_flop_counter(when):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=99, num_hidden_layers=3, **sizes))
    ids = torch.randint(99, (2, 96))
    plan, plain = planned_midway(model, batch := {"input_ids": ids, "labels": ids}, 0.3)
    assert any(block.saved for block in plan.blocks)
    with ExitStack() as stack:
        if when != "backward":
            stack.enter_context(FlopCounterMode(display=False))
        loss = model(**batch).loss
        if when == "forward":
            stack.close()
        if when == "backward":
            stack.enter_context(FlopCounterMode(display=False))
        loss.backward()
    plain(**batch).loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("change", ["attribute", "key", "class attribute", "module", "hook"])
def test_state_that_changes_after_many_equal_steps_is_replayed(change):
    class Steady(nn.Linear):
        shared: ClassVar = [1.0]

        def forward(self, rows):
            scale = self.scale * self.shared[0] * self.options.get("gain", 1)
            return self.inner(super().forward(rows) * scale).sin()

    def gradients(model):
        for block in model:
            block.scale, block.options, block.inner = 1.0, {"loss": 2}, nn.Tanh()
        Steady.shared = [1.0]
        for _ in range(3):
            model(batch).sum().backward()
        for block in model:
            if change == "key":
                block.options["gain"] = block.options.pop("loss")
            block.scale = 3.0 if change == "attribute" else block.scale
            block.inner = nn.Sigmoid() if change == "module" else block.inner
        Steady.shared = [3.0] if change == "class attribute" else Steady.shared
        hooked = model if change == "hook" else ()
        hooks = [each.inner.register_forward_hook(lambda _, __, y: y * y) for each in hooked]
        loss = model(batch).sum()
        for block in model:
            block.scale, block.inner, Steady.shared[0] = 5.0, nn.ReLU(), 7.0
            block.options.clear()
        for hook in hooks:
            hook.remove()
        loss.backward()
        return [each.grad for each in model.parameters()]

    model, batch = nn.Sequential(Steady(8, 8), Steady(8, 8)), torch.randn(16, 8)
    plain = copy.deepcopy(model)
    for block in model:
        Patch(block, Checkpoint("block", (), (), ModelLock()))
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("hold", [lambda tensor: tensor, lambda tensor: [(tensor,)]])
def test_a_tensor_that_is_set_for_one_step_does_not_outlive_it(hold):
    block = nn.Linear(8, 8)
    Patch(block, Checkpoint("block", (), (), ModelLock()))
    for _ in range(4):
        block.memory = hold(tensor := torch.zeros(4096))
        block(torch.randn(4, 8)).sum().backward()
        reference, block.memory = weakref.ref(tensor), None
        del tensor
        assert reference() is None


def test_a_selective_checkpoint_watches_only_the_modules_that_it_names():
    def count_modes(block, hidden):
        modes.append(torch._C._len_torch_dispatch_stack())
        return hidden

    modes = []
    model, batch = stack([count_modes])
    plan = everywhere(model, batch, selective=True)
    products = []
    for saved in ((), ("up:addmm",)):
        blocks = tuple(block._replace(saved=saved) for block in plan.blocks)
        exported(own := copy.deepcopy(model), replace(plan, blocks=blocks))
        modes.clear()
        own(batch).sum().backward()
        assert modes == [0] * 6
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in own.modules())
        with torch.profiler.profile() as profile:
            own(batch).sum().backward()
        products.append(sum(event.name == "aten::copy_" for event in profile.events()))
    assert products[0] - products[1] == 3  # Each product that runs copies its bias.


def test_a_sketch_of_bfloat16_copies_nothing():
    values = torch.randn(512, 512).bfloat16()
    assert peak_of(lambda: Sketches.of([values]), values.device) < values.nbytes // 32
    assert torch.backends.mkldnn.enabled


def test_nothing_is_saved_in_a_compiled_submodule_and_our_hooks_are_not_compiled():
    torch.compiler.reset()
    model, batch = stack([])
    for block in model:
        block.down = torch.compile(block.down, backend="eager")
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan, plain = planned_midway(model, batch, 0.6, blocks=Block)
        torch.testing.assert_close(history(model, batch, 2), history(plain, batch, 2))
    assert set(plan.problem.modules) == {name for n in "012" for name in (n, f"{n}.up")}
    assert not [each for each in caught if "sketches.py" in str(each.message)]


def test_planning_leaves_a_compiled_submodule_and_later_models_compiled():
    torch.compiler.reset()
    runs = []

    def counting(graph, _):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    model, batch = perceptron()
    for block in model:
        block[2] = torch.compile(block[2], backend=counting)
    kt.checkpoint(model, batch, peak="min")
    model(batch)
    assert len(runs) == len(model)
    torch.compile(perceptron()[0], backend=counting)(batch)
    assert len(runs) == len(model) + 1
