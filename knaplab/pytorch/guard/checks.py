"""Check each step against its plan: at the model's call, at each block and at the backward pass.

Each fact is checked at the first moment that shows it, which is before it can pass the limit.

A model's forward passes, from their start until a backward pass has used their graph.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan
from knaplab.peak.checkpoints.signature import (
    AUTOCAST,
    Difference,
    Effect,
    Shapes,
    StepSignature,
    larger,
)
from knaplab.peak.checkpoints.trace import ON_DATA
from knaplab.pytorch.guard.replanning import UNPLANNED, Plans, runs
from knaplab.pytorch.private import eager
from knaplab.pytorch.private.eager import retains_graph, running_backward, sharding_of, tensors_in
from knaplab.pytorch.runtime.patch import ModelLock, holds_cache
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.signing import (
    autocast_of,
    kernels_of,
    parameters_in,
    shapes_in,
    signature_of,
    with_choices,
)
from knaplab.units import format_size


class AutogradGraph:
    """Stands for one forward pass's graph. Only that graph holds it, so it dies with it."""

    def __init__(self, before_backward: Callable[[int], None]) -> None:
        # Weakly, as no collector sees a cycle that runs through autograd's nodes.
        self._before_backward = weakref.WeakMethod(before_backward)
        self.thread, self.is_built, self.is_used = threading.get_ident(), False, False

    def attach(self, output: Any) -> None:
        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node is not None:
                node.register_prehook(self._enter)

    def _enter(self, _: Any) -> None:
        number = running_backward()
        if self.is_built and number is not None and (tell := self._before_backward()):
            self.is_used = not retains_graph()
            tell(number)


@dataclass
class ForwardPass:
    """A forward pass that has not returned.

    Attributes
    ----------
    autocast
        The dtype that the model itself was called under. Its blocks may see another.
    load
        The elements that its blocks have been given so far, or None before the first.
    on_success, is_told
        What to call if it returns, and whether the user has been warned of it.
    """

    batch: Batch
    step: StepSignature
    plan: CheckpointPlan
    graph: AutogradGraph
    kernels: str
    autocast: str
    load: int | None = None
    on_success: Callable[[bool], object] | None = None
    is_told: bool = False


@dataclass
class Passes:
    """``running`` holds each thread's pass, or None for one that needs no checks."""

    running: dict[int, ForwardPass | None] = field(default_factory=dict)
    last_backward: int | None = None
    _graphs: list[weakref.ref[AutogradGraph]] = field(default_factory=list)

    def waiting(self) -> list[AutogradGraph]:
        """The graphs that still hold their saved tensors."""
        alive = (reference() for reference in self._graphs)
        graphs = [graph for graph in alive if graph and graph.is_built and not graph.is_used]
        self._graphs = [*map(weakref.ref, graphs)]
        return graphs

    def add(self, graph: AutogradGraph) -> None:
        graph.is_built = True
        self._graphs.append(weakref.ref(graph))

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, ()


_MOST_PASSES = 16  # More than this are graphs that a loop keeps by mistake.
# What no new plan can mend in time, and what the user can do about it.
_WARNINGS = {
    "compile": ("The model runs under torch.compile, which decides for itself what to keep", ""),
    "replica": ("The model runs under DataParallel", "Use DistributedDataParallel."),
    "threads": ("Several threads run steps of this model at once, and the plan is for one", ""),
    "cache": (
        "This step has a key-value cache, which cannot be checkpointed",
        "Hugging Face's models make one after eval(): pass use_cache=False, or use torch.no_grad.",
    ),
    "bypass": (
        "A block ran outside a call of the planned model, so only its shapes can be checked",
        "Call model(...), not model.forward(...), and plan the module that your loop calls.",
    ),
    "load": (
        "The blocks were given more elements than in the traced step",
        "Plan with the batch that makes the model do the most.",
    ),
    "retain": (
        "This backward pass keeps its graph (retain_graph or create_graph), which no plan counts",
        "Allow twice the planned peak, or more with create_graph.",
    ),
    "graphs": (
        f"The graphs of over {_MOST_PASSES} forward passes are alive",
        "Detach the results that you keep, or use torch.no_grad.",
    ),
    "accumulate": ("Gradients accumulate, and the plan was made with accumulate=False", ""),
    "unsynced": ("FSDP2 accumulates whole gradients, without synchronising them", ""),
}


class Checks:
    """``plan`` is the latest step's, and ``loop`` the most demanding one that steps have shown."""

    def __init__(self, model: nn.Module, plans: Plans) -> None:
        self.model, self.plans, self.is_lifted = model, plans, False
        self.plan, self.loop = plans.first, plans.first.step.loop
        self.lock, self._passes = ModelLock(), Passes()
        self._given: Batch | None = None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Let the model run as if it had no plan. Other threads wait."""
        with self.lock.held_for(threading.current_thread()):
            was_lifted = self.is_lifted
            try:
                self.is_lifted = True
                yield
            finally:
                self.is_lifted = was_lifted

    @contextmanager
    def within(self, batch: Batch) -> Iterator[None]:
        """Have a trainer's whole step stand for each call of the model that it makes."""
        earlier = self._given
        try:
            self._given = batch
            yield
        finally:
            self._given = earlier

    def warn(self, topic: str) -> None:
        (cause, advice), limit = _WARNINGS[topic], format_size(self.plan.limit)
        self.plans.say(topic, f"{cause}. The limit of {limit} may not hold. {advice}".strip())

    def warn_of_whole(self, sentence: str) -> None:
        limit = format_size(self.plan.limit)
        self.plans.say(sentence.split()[-1], f"{sentence}. The limit of {limit} may not hold.")

    def before_reading(self, operation: str, size: int) -> None:
        if self.plan.peak + size > self.plan.limit:
            self.plans.say(
                "logits",
                f"The plan computes the loss in chunks, but {operation.strip('_')} needs "
                f"{format_size(size)} of logits at once. The limit of "
                f"{format_size(self.plan.limit)} may not hold. Read fewer of them, or give "
                "kt.checkpoint your loss as loss=.",
            )

    def plan_of_this_pass(self) -> CheckpointPlan | None:
        """None outside a checked step, such as for a call of the head alone."""
        running = self._passes.running.get(threading.get_ident())
        if self.is_lifted or not running:
            return self.plan if "bypass" in self.plans.said and not self.is_lifted else None
        return running.plan

    @contextmanager
    def beginning(self) -> Iterator[bool]:
        """Take this thread's turn, and yield whether a call of the model may be a training step."""
        with self.lock.held_for(threading.current_thread()):
            if not self.is_lifted:
                self._passes.running[threading.get_ident()] = None
            is_forward = eager.running_backward() is None
            yield is_forward and torch.is_grad_enabled() and not self.is_lifted

    def before_forward(self, modules: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> None:
        parameters = parameters_in(modules)
        if not any(each.requires_grad for each in (*parameters, *tensors_in((args, kwargs)))):
            return
        if holds_cache(args, kwargs):
            self.warn("cache")
            return
        self._count_passes()
        request, first, kernels = self.plans.request, self.plans.first, kernels_of(parameters)
        loss, paths = request.loss if request else None, [block.path for block in first.blocks]
        batch = self._given or Batch(args, kwargs, loss, keeps_mode=True)
        step = with_choices(signature_of(modules, batch, self.loop, paths), first)
        step = step._replace(has_own_loss=first.step.has_own_loss)
        self.loop, graph = step.loop, AutogradGraph(self._before_backward)
        running = ForwardPass(batch, step, self.plan, graph, kernels, autocast_of(kernels))
        if not first.blocks:
            running.step = step.under(running.autocast)
        self._settle(running)
        self._passes.running[threading.get_ident()] = running

    def _count_passes(self) -> None:
        running = [each.graph for each in list(self._passes.running.values()) if each]
        waiting = self._passes.waiting() + running
        passes, planned = len(waiting) + 1, self.plan.step.loop.passes
        if passes <= self.loop.passes or passes * self.plan.peak <= planned * self.plan.limit:
            return
        if any(graph.thread != threading.get_ident() for graph in waiting):
            self.warn("threads")
        elif passes > _MOST_PASSES:
            self.warn("graphs")
        else:
            self.loop = self.loop._replace(passes=passes)

    def _settle(self, running: ForwardPass, doubts: Sequence[Difference] = ()) -> None:
        may_trace = not self.lock.is_shared  # A trace swaps the weights that others are using.
        with self.lifted() if may_trace else nullcontext():
            running.plan, running.on_success = self.plans.for_step(
                self.model, running.batch, running.step, doubts, may_trace=may_trace
            )
        self.plan = running.plan

    def _settle_again(self, running: ForwardPass, doubts: Sequence[Difference] = ()) -> None:
        """From inside the pass, under the autocast that the model was called with."""
        dtype = getattr(torch, running.autocast, None)
        with torch.autocast(running.kernels, dtype, enabled=dtype is not None):
            self._settle(running, doubts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, output: Any) -> None:
        """``output`` is None if the model raised."""
        running = None if self.is_lifted else self._passes.running.pop(threading.get_ident(), None)
        if running and output is not None:
            running.graph.attach(output)
            with self.lock.held_for(threading.current_thread()):
                self._passes.add(running.graph)
                if running.on_success:
                    running.on_success(running.is_told)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_block(
        self, number: int, block: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> ForwardPass | None:
        running = self._passes.running.get(threading.get_ident())
        is_bypass = threading.get_ident() not in self._passes.running
        if not (running or is_bypass) or eager.running_backward() is not None:
            return None
        if holds_cache(args, kwargs):
            self.warn("cache")
            if running:
                running.is_told = True
            return None
        shapes = shapes_in(args, kwargs)
        if running:
            self._check_pass(running, shapes)
        elif "compile" not in self.plans.said:
            self.warn("bypass")
        first = self.plans.first
        plan = first if first.step.shapes is None else (running or self).plan
        # Where the data decides, as in a loop over experts,
        # a block's shapes say nothing about the batch.
        if block.training and (is_bypass or plan.step.shapes is None) and ON_DATA not in plan.notes:
            self._check_shapes(plan.blocks[number], block, Batch(args, kwargs), running)
        return running

    def _check_pass(self, running: ForwardPass, shapes: Shapes) -> None:
        if running.load is None:  # Only a block sees autocast that is entered inside forward.
            running.step = running.step.under(autocast_of(running.kernels))
            if running.step.settings[AUTOCAST] != running.plan.step.settings.get(AUTOCAST):
                self._settle_again(running)
        running.load = load = (running.load or 0) + sum(map(math.prod, shapes.values()))
        plan, planned = running.plan, running.plan.step.load
        is_over = 0 < planned < load and load * plan.peak > planned * plan.limit
        if is_over and not running.on_success:
            self.warn("load")

    def _check_shapes(
        self, choice: BlockPlan, block: nn.Module, batch: Batch, running: ForwardPass | None
    ) -> None:
        """For a step whose own arguments the plan does not know."""
        planned, shapes = choice.shapes, shapes_in(batch.args, batch.kwargs)
        is_settled = running is not None and running.plan.step.shapes is not None
        # A step that was traced may have its elements in another shape, as when it is packed.
        found = [] if is_settled else [each.name for each in larger(planned, shapes)]
        most = max(map(math.prod, planned.values()), default=0)
        found += [name for name in planned if math.prod(shapes.get(name, (0,))) > most]
        unknown = [name for name in shapes if len(planned.get(name, ())) != len(shapes[name])]
        if found:
            with self.lifted():
                if self.lock.is_shared or runs(block, batch):
                    raise OutOfMemory(
                        "This batch is larger than the one that the plan for "
                        f"{format_size(self.plan.limit)} was made for. In the block "
                        f"{choice.path!r}, its argument {found[0]} has the shape "
                        f"{list(shapes[found[0]])}, not {list(planned[found[0]])}. "
                        "Call kt.checkpoint with your largest batch."
                    )
        elif planned and unknown and running and not (is_settled or running.on_success):
            words = (
                f"the block {choice.path!r} is given {unknown[0]} in the shape "
                f"{list(shapes[unknown[0]])}, where the plan has no such tensor"
            )
            self._settle_again(running, [Difference(Effect.UNSURE, UNPLANNED, words)])

    def _before_backward(self, number: int) -> None:
        """What shows only now is told now, and planned for from the next step on."""
        if number == self._passes.last_backward:
            return
        self._passes.last_backward, plan, loop = number, self.plan, self.loop
        if eager.retains_graph() and (torch.is_grad_enabled() or 2 * plan.peak > plan.limit):
            self.warn("retain")
        is_synced = loop.shards > 1 and not loop.is_unsynced
        if is_synced and sharding_of(list(self.model.modules())).is_unsynced:
            self.loop = self.loop._replace(is_unsynced=True)
            self.warn("unsynced")
        if not loop.accumulate:
            parameters = parameters_in(list(self.model.modules()))
            held = sum(p.numel() * p.element_size() for p in parameters if p.grad is not None)
            # A small part of the model, which the loss calls, may have its gradients already.
            is_most = 2 * held > plan.model.gradient_bytes
            if is_most and plan.peak + held // loop.shards > plan.limit:
                self.loop = self.loop._replace(accumulate=True)
                self.warn("accumulate")
