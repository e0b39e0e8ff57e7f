"""Check each step against its plan: at the model's call, at each block and at the backward pass.

Each fact is checked as soon as it is visible. For what no fact shows, the step itself is measured:
on a GPU by the allocator's counters, and on a CPU by the sizes of its tensors.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from knaplab.peak.checkpoints.plan import CheckpointPlan, with_choices
from knaplab.peak.checkpoints.signature import AUTOCAST, StepSignature
from knaplab.peak.checkpoints.trace import InputSizes
from knaplab.pytorch import gpu
from knaplab.pytorch.guard.metering import FinishedPass, Metering
from knaplab.pytorch.guard.replanning import OnSuccess, Replanner, larger_block_input
from knaplab.pytorch.private.eager import (
    next_node_number,
    retains_graph,
    running_backward,
    sharding_of,
    tensors_held_by,
    tensors_in,
)
from knaplab.pytorch.runtime.patch import ModelLock, holds_cache
from knaplab.pytorch.runtime.verifier import after_backward
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.module_inputs import InputCounter
from knaplab.pytorch.trace.signing import (
    autocast_of,
    parameters_in,
    shapes_in,
    signature_of,
)
from knaplab.pytorch.trace.tracing import accepts
from knaplab.units import format_size

_MOST_PASSES = 16  # More than this are graphs that a loop keeps by mistake.
# The cases in which no plan can keep the limit: their causes, and what the user can do.
_WARNINGS = {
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


class AutogradGraph:
    """A marker for one forward pass's graph. Only the graph holds it, so they die together."""

    def __init__(self, before_backward: Callable[[int], None]) -> None:
        # Weak, because the garbage collector cannot see a cycle through autograd's nodes.
        self._before_backward = weakref.WeakMethod(before_backward)
        self.thread, self.is_built, self.is_used = threading.get_ident(), False, False

    def attach(self, output: Any) -> None:
        for node in {tensor.grad_fn for tensor in tensors_held_by(output)}:
            if node is not None:
                node.register_prehook(self._enter)

    def _enter(self, _: Any) -> None:
        number = running_backward()
        if self.is_built and number is not None and (notify := self._before_backward()):
            self.is_used = not retains_graph()
            notify(number)


@dataclass
class ForwardPass:
    """A forward pass that has not returned.

    Attributes
    ----------
    autocast
        The dtype that the model itself was called under. Its blocks may see another.
    counter
        On a device with no counters of its own, what enters the modules.
    first_node
        The number of its first autograd node.
    on_success, already_warned
        What to call if it returns, and whether the user has been warned of it.
    """

    batch: Batch
    step: StepSignature
    plan: CheckpointPlan
    graph: AutogradGraph
    device: torch.device
    autocast: str
    has_begun_blocks: bool = False
    counter: InputCounter | None = None
    on_success: OnSuccess | None = None
    already_warned: bool = False
    first_node: int = 0

    def finished(self) -> FinishedPass:
        nodes = range(self.first_node, next_node_number())
        return FinishedPass(self.batch, self.step, self.plan, self.outer_autocast, nodes)

    @property
    def outer_autocast(self) -> Callable[[], torch.autocast]:
        """A trace calls the model anew, so it needs the autocast of the outer call."""
        dtype = getattr(torch, self.autocast, None)
        return partial(torch.autocast, self.device.type, dtype, enabled=dtype is not None)


@dataclass
class Passes:
    """A model's forward passes, from their start until a backward pass has used their graph.

    ``running`` has each thread's current pass, or None for one that needs no checks.
    """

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


class Checks:
    """The checks of one model's steps.

    ``plan`` is the latest step's plan, and ``loop`` the most demanding loop that has been seen.
    """

    by_identity: ClassVar[weakref.WeakValueDictionary[int, "Checks"]] = (
        weakref.WeakValueDictionary()
    )

    def __new__(cls, *_: Any) -> "Checks":
        made = super().__new__(cls)  # Copies come here too.
        cls.by_identity[id(made)] = made
        return made

    def __init__(self, model: nn.Module, replanner: Replanner) -> None:
        self.model, self.replanner, self.is_suspended = model, replanner, False
        self.plan, self.loop = replanner.first, replanner.first.step.loop
        self.lock, self._passes, self._metering = ModelLock(), Passes(), Metering()
        self._trainer_batch: Batch | None = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let the model run as if it had no plan. Other threads wait."""
        with self.lock.held_for(threading.current_thread()):
            was_suspended = self.is_suspended
            try:
                self.is_suspended = True
                yield
            finally:
                self.is_suspended = was_suspended

    @contextmanager
    def within(self, batch: Batch) -> Iterator[None]:
        """Compare the model's calls by a trainer's inputs, and not by their own arguments."""
        earlier = self._trainer_batch
        try:
            self._trainer_batch = batch
            yield
        finally:
            self._trainer_batch = earlier

    def warn(self, topic: str) -> None:
        self._warn(topic, *_WARNINGS[topic])

    def _warn(self, topic: str, cause: str, advice: str = "") -> None:
        message = f"{cause}. The limit of {format_size(self.plan.limit)} may not hold. {advice}"
        self.replanner.warn_once(topic, message.strip())

    def warn_of_unsplit(self, sentence: str) -> None:
        self._warn(sentence.split()[-1], sentence)

    def warn_of_compiler(self, *, is_one_graph: bool) -> None:
        """Say what torch.compile changes in this plan."""
        plan, pieces = self.plan, self.plan.splits.kinds()
        eager = set() if is_one_graph else {each.block for each in plan.tiles}
        compiled = [block for block in plan.blocks if block.path not in eager]
        selective = sum(block.checkpoint and bool(block.saved) for block in compiled)
        free = sum(not block.checkpoint for block in compiled)
        changes = {
            f"selective checkpoints ({selective}) become whole in blocks that compile": selective,
            f"the compiler chooses what the blocks without a checkpoint ({free}) keep": free,
            f"{pieces} run outside the graph": pieces and not is_one_graph,
            f"fullgraph=True drops {pieces}": pieces and is_one_graph,
            "compiled code is not checked against the plan, nor its recomputation compared": True,
        }
        listed = "; ".join(words for words, applies in changes.items() if applies)
        self._warn("compile", f"Under torch.compile, {listed}")

    def before_reading(self, operation: str, size: int) -> None:
        """Warn if the limit has no room for reading ``size`` bytes of chunked logits at once."""
        if self.plan.peak + size > self.plan.limit:
            needs = f"{operation.strip('_')} needs {format_size(size)} of logits at once"
            advice = "Read fewer of them, or give kt.checkpoint your loss as loss=."
            self._warn("logits", f"The plan computes the loss in chunks, but {needs}", advice)

    def plan_of_this_pass(self) -> CheckpointPlan | None:
        """The plan of this thread's step, or None outside one, as when the head is called alone."""
        running = self._passes.running.get(threading.get_ident())
        if self.is_suspended or not running:
            is_unchecked = self.replanner.warned & {"bypass", "compile"}
            return self.plan if is_unchecked and not self.is_suspended else None
        return running.plan

    @contextmanager
    def beginning(self) -> Iterator[bool]:
        """Take this thread's turn, and yield whether a call of the model may be a training step."""
        with self.lock.held_for(threading.current_thread()):
            if not self.is_suspended:
                self._passes.running[threading.get_ident()] = None
            is_forward = running_backward() is None
            yield is_forward and torch.is_grad_enabled() and not self.is_suspended

    def before_forward(
        self, named: dict[str, nn.Module], args: Any, kwargs: dict[str, Any]
    ) -> None:
        modules = list(named.values())
        parameters = parameters_in(modules)
        if not any(each.requires_grad for each in (*parameters, *tensors_in((args, kwargs)))):
            return
        if holds_cache(args, kwargs):
            self.warn("cache")
            return
        self._metering.latest = None  # Its arguments may hold its graph.
        self._plan_for_overrun()
        self._count_passes()
        request, first = self.replanner.request, self.replanner.first
        loss, paths = request.loss if request else None, [block.path for block in first.blocks]
        batch = self._trainer_batch or Batch(args, kwargs, loss, keeps_mode=True)
        step = with_choices(signature_of(modules, batch, self.loop, paths), first)
        step = step._replace(has_own_loss=first.step.has_own_loss)
        self.loop, graph = step.loop, AutogradGraph(self._before_backward)
        device = gpu.home_of(parameters)
        running = ForwardPass(batch, step, self.plan, graph, device, autocast_of(device.type))
        if not first.blocks:
            running.step = step.under(running.autocast)
        self._choose_plan(running)
        if self.lock.is_shared:  # Other threads' memory would count as this step's.
            self._metering.meter = None
        elif gpu.has_counters(device):
            self._metering.start(device, step, parameters, is_first=not self._passes.waiting())
        else:
            running.counter = InputCounter(named)
        running.first_node = next_node_number()
        self._passes.running[threading.get_ident()] = running

    def _after_backward(self) -> None:
        done, measured = self._metering.end()
        if done and measured:
            if self.replanner.is_overrun(done.plan, measured):
                self._metering.overrun = done, measured
                self.replanner.warn_of_overrun(done.plan, measured)
        elif done and not self.lock.is_shared:
            with self.suspended(), done.autocast():
                self.replanner.check_inputs(self.model, done.batch, done.with_results(), done.plan)

    def _plan_for_overrun(self) -> None:
        """Plan for the last step's overrun, now that its memory is free."""
        overrun, self._metering.overrun = self._metering.overrun, None
        if overrun and not self.lock.is_shared:
            done, measured = overrun
            with self.suspended(), done.autocast():
                self.replanner.allow_for(self.model, done.batch, done.step, done.plan, measured)

    def _count_passes(self) -> None:
        """Count the forward passes that await a backward pass, and plan for them if need be."""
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

    def _choose_plan(self, running: ForwardPass) -> None:
        may_trace = not self.lock.is_shared  # A trace patches modules that others are running.
        with self.suspended() if may_trace else nullcontext():
            running.plan, running.on_success = self.replanner.plan_for(
                self.model, running.batch, running.step, may_trace=may_trace
            )
        self.plan = running.plan

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, output: Any) -> None:
        """Note the end of a forward pass. ``output`` is None if the model raised."""
        running = (
            None if self.is_suspended else self._passes.running.pop(threading.get_ident(), None)
        )
        inputs = running.counter.stop() if running and running.counter else None
        if running and output is not None:
            self._metering.read()
            running.graph.attach(output)
            with self.lock.held_for(threading.current_thread()):
                self._passes.add(running.graph)
                self._check_finished(running.finished(), running, inputs)

    def _check_finished(
        self, done: FinishedPass, running: ForwardPass, inputs: InputSizes | None
    ) -> None:
        """Check what entered the modules. Unless that settles it, measure the rest of the step."""
        is_settled = bool(running.on_success or running.already_warned or self.lock.is_shared)
        if running.on_success:
            running.on_success(running.already_warned)
        elif inputs and not is_settled:
            step = done.step._replace(inputs=inputs)
            with self.suspended():
                is_settled = self.replanner.check_inputs(self.model, done.batch, step, done.plan)
        if self._metering.meter or (inputs is not None and not is_settled):
            self._metering.latest = done

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_block(
        self, number: int, block: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> ForwardPass | None:
        running = self._passes.running.get(threading.get_ident())
        is_bypass = threading.get_ident() not in self._passes.running
        if not (running or is_bypass) or running_backward() is not None:
            return None
        if holds_cache(args, kwargs):
            self.warn("cache")
            if running:
                running.already_warned = True
            return None
        if running:
            self._metering.read()
            if not running.has_begun_blocks:
                self._check_autocast(running)
        else:
            self._check_bypass(number, block, Batch(args, kwargs))
        return running

    def _check_autocast(self, running: ForwardPass) -> None:
        """Check the autocast that the blocks run under, which only the first of them shows."""
        running.has_begun_blocks = True
        running.step = running.step.under(autocast_of(running.device.type))
        if running.step.settings[AUTOCAST] != running.plan.step.settings.get(AUTOCAST):
            with running.outer_autocast():
                self._choose_plan(running)
            if running.counter:  # A trace has had one of its own.
                running.counter = InputCounter(dict(self.model.named_modules()))

    def _check_bypass(self, number: int, block: nn.Module, batch: Batch) -> None:
        """Check a block that runs outside a call of the model, where only its shapes are known."""
        if "compile" not in self.replanner.warned:
            self.warn("bypass")
        error = larger_block_input(self.plan, number, shapes_in(batch.args, batch.kwargs))
        if error and block.training:
            with self.suspended():
                if self.lock.is_shared or accepts(block, batch):
                    raise error

    def _before_backward(self, number: int) -> None:
        """Warn about changes that first show in the backward pass, and plan for them later."""
        self._metering.read()
        if number == self._passes.last_backward:
            return
        if self._metering.latest:
            after_backward(self._after_backward)
        self._passes.last_backward, plan, loop = number, self.plan, self.loop
        if retains_graph() and (torch.is_grad_enabled() or 2 * plan.peak > plan.limit):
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
