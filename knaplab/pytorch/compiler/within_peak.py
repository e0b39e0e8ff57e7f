"""``compile(peak=)``: plan by simulation, then verify by a rehearsal, which is a measured run."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from tqdm import tqdm

from knaplab.errors import InvalidProblem
from knaplab.peak.graph.saved_set import PeakPlan
from knaplab.peak.graph.searching import Search, out_of_memory
from knaplab.progress import progress_bar
from knaplab.pytorch.compiler.capturing import STOCK_BUDGETS
from knaplab.pytorch.compiler.solver import warn
from knaplab.pytorch.compiler.step_builder import StepWithNodes, Workspaces, build_step, flops
from knaplab.pytorch.measuring import device_of, keeping_random_state, loss_of, peak_of
from knaplab.pytorch.private.dynamo import (
    Backend,
    NotOneGraph,
    PlannedBackend,
    Wrapper,
    compiling_for_a_peak,
    one_graph,
    recompile_limit,
)
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.private.shape_only import real_tensors
from knaplab.units import format_size, parse_size

# For scalars that no graph holds, such as a summed or scaled loss and its gradient: half for
# those of the rehearsal, and half for the caller's.
RESERVE = 4096
# Shares of the limit that the first plan leaves free.
FUSED_MARGIN = 0.10
UNREHEARSED_MARGIN = 0.15
_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_ATTEMPTS = 3
_USE_CHECKPOINT = "use kt.checkpoint, which needs no compiler and takes any shape"


class WithinPeak(Wrapper):
    """A model under a limit on its peak. The original is ``model``."""

    def __init__(
        self,
        model: Callable[..., Any],
        peak: float | str,
        backend: Backend,
        options: dict[str, Any],
    ) -> None:
        super().__init__(model, peak, backend, options)
        is_lowest = isinstance(peak, str) and peak.strip().lower() == "min"
        self._limit = None if is_lowest else int(parse_size(peak, "peak"))
        if self._limit is not None and self._limit <= RESERVE:
            raise InvalidProblem(f"peak is {peak!r}: give a size with a unit, such as '6 GiB'.")
        if options.get("dynamic") or options.get("fullgraph") is False:
            raise InvalidProblem(
                "A peak holds for one graph and one shape, and each new shape gets a new plan: "
                f"leave out dynamic=True and fullgraph=False, or {_USE_CHECKPOINT}."
            )
        options = options | {"dynamic": False, "fullgraph": True}
        self._backend = _RehearsingBackend(backend, self._limit, **options)
        # A tuple hides it from nn.Module, which would list the parameters twice.
        self._compiled = (self._backend.compile(model),)
        self._warned_of: set[str] = set()

    @property
    def plans(self) -> list[PeakPlan]:
        """One for each kind of training input so far."""
        return list(self._backend.plans)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, planning first for new inputs. A call without gradients is eager."""
        if not torch.is_grad_enabled():
            return self.model(*args, **kwargs)
        try:
            with one_graph():
                output = self._compiled[0](*args, **kwargs)
        except NotOneGraph as error:
            advice = "Remove the cause, which the error above locates"
            if any(getattr(module, "gradient_checkpointing", False) for module in self.modules()):
                advice = "Call gradient_checkpointing_disable() first, as the plan takes its place"
            raise InvalidProblem(
                f"This model's peak cannot be held: {error}. {advice}, or {_USE_CHECKPOINT}."
            ) from error.__cause__
        self._warn_of_the_loop()
        return output

    def _warn_of_the_loop(self) -> None:
        held = sum(p.grad.nbytes for p in self.parameters() if p.grad is not None)
        if held and self._limit and (total := held + self._backend.largest_peak) > self._limit:
            self._warn_once(
                "accumulation",
                f"Gradients from an earlier batch take {format_size(held)}. While they accumulate, "
                f"the peak is about {format_size(total)}, over the limit of "
                f"{format_size(self._limit)}. Lower peak= by their size, or {_USE_CHECKPOINT}.",
            )
        if len(self._backend.plans) > recompile_limit():
            self._warn_once(
                "shapes",
                f"This model has met {len(self._backend.plans)} kinds of input, and each costs a "
                f"search and a compilation. Pad the inputs to fewer shapes, or {_USE_CHECKPOINT}.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)


class _PeakChooser(Chooser):
    """Plans one graph at each attempt, for ``target``: at first, the limit less a margin.

    With no limit, it takes the lowest peak.
    """

    def __init__(self, limit: int | None, fused: bool, replays: bool, bar: "tqdm[Any]") -> None:
        self.limit, self.fused, self._replays, self._bar = limit, fused, replays, bar
        self.target = 0 if limit is None else None
        self.chosen: list[tuple[StepWithNodes, PeakPlan]] = []
        self.can_rehearse = True
        self._workspaces = Workspaces()
        self._stock: dict[float, list[str]] = {}

    def progress(self, stage: str) -> None:
        self._bar.set_description_str(f"knaplab: {stage}", refresh=False)
        self._bar.update()

    def choose_cut(self, graph: JointGraph, share: float) -> list[fx.Node]:
        if self.chosen:
            raise InvalidProblem(
                "This model's peak cannot be held: PyTorch plans its nested regions one by one. "
                f"Remove nested_compile_region, or {_USE_CHECKPOINT}."
            )
        self.can_rehearse = not (self._replays or any(map(_has_effects, graph.graph.nodes)))
        margin = (FUSED_MARGIN * self.fused) if self.can_rehearse else UNREHEARSED_MARGIN
        target = (
            int(((self.limit or 0) - RESERVE) * (1 - margin))
            if self.target is None
            else self.target
        )
        built = build_step(graph, self.fused, {"stock": self._stock_cuts(graph)}, self._workspaces)
        plan = Search(built.step, progress=lambda: self.progress("searching")).nearest(target)
        # Under fusion the simulation can be high, so a near miss gets its rehearsal.
        slack = 1 + margin if self.can_rehearse else 1 - margin
        if self.limit and plan.peak > (self.limit - RESERVE) * slack:
            raise out_of_memory(self.limit, plan, math.ceil(plan.peak / (1 - margin)) + RESERVE)
        self.target = target
        self.chosen.append((built, plan))
        self.progress("compiling")
        return built.nodes_saved_by(plan)

    def _stock_cuts(self, graph: JointGraph) -> dict[float, list[fx.Node]]:
        """PyTorch is asked once. A later attempt has an equal graph, with the same names."""

        def budgets() -> Iterator[float]:
            for budget in STOCK_BUDGETS:
                self.progress(f"asking PyTorch for its plan at a budget of {budget:g}")
                yield budget

        if not self._stock:
            cuts = graph.stock_cuts(budgets(), flops)
            self._stock = {budget: [node.name for node in cut] for budget, cut in cuts.items()}
        nodes = {node.name: node for node in graph.graph.nodes}
        return {
            b: [nodes[name] for name in names if name in nodes] for b, names in self._stock.items()
        }


class _RehearsingBackend(PlannedBackend):
    """Returns a compiled graph only after a real pass of it has stayed within the limit."""

    def __init__(self, backend: Backend, limit: int | None, **options: Any) -> None:
        super().__init__(backend, None, **options)
        self._limit, self._fused = limit, backend == "inductor"
        graphs = (options.get("options") or {}).get("triton.cudagraphs")
        self._has_cuda_graphs = bool(graphs) or options.get("mode") in _CUDA_GRAPH_MODES
        self.plans: list[PeakPlan] = []
        self.largest_peak = 0

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **_: Any) -> Any:
        # The replay of a CUDA graph allocates nothing, so a rehearsal would see nothing.
        replays = self._has_cuda_graphs and any(tensor.is_cuda for tensor in tensors_in(inputs))
        layout = "{desc} [{elapsed}]"
        with progress_bar(layout, desc="knaplab") as bar:
            chooser = _PeakChooser(self._limit, self._fused, replays, bar)
            return self._rehearsed(module, inputs, chooser)

    def _rehearsed(self, module: fx.GraphModule, inputs: list[Any], chooser: _PeakChooser) -> Any:
        limit = self._limit
        for attempt in range(1, _ATTEMPTS + 2):
            chooser.chosen.clear()
            with compiling_for_a_peak():
                compiled = self.compile_graph(copy.deepcopy(module), inputs, chooser)
            if not chooser.chosen:
                _check_no_backward(module)
                return compiled
            ((built, plan),) = chooser.chosen
            if not chooser.can_rehearse:
                needed = plan.peak
                warn(
                    "A step with collectives, side effects or CUDA graphs cannot be rehearsed, "
                    f"so its peak is simulated, not measured: {format_size(plan.peak)}"
                    + (
                        f", which leaves at least {UNREHEARSED_MARGIN:.0%} of the limit free."
                        if limit
                        else "."
                    )
                )
                break
            chooser.progress("rehearsing")
            try:
                needed = _rehearse(compiled, inputs, built.mutated) + RESERVE // 2
            except torch.OutOfMemoryError:  # The device has less room than the limit says.
                if limit is None:
                    raise
                needed = int(limit * (1 + UNREHEARSED_MARGIN))
            if limit is None or needed <= limit:
                break
            if plan.peak > (chooser.target or 0):
                raise out_of_memory(limit, plan, needed)
            # Aim lower by more than the miss, and in the end for the lowest peak there is.
            chooser.target = int(0.97 * plan.peak * limit / needed) if attempt < _ATTEMPTS else 0
        self.plans.append(plan)
        self.largest_peak = max(self.largest_peak, needed)
        return compiled


def _has_effects(node: fx.Node) -> bool:
    """Whether a node communicates with other ranks, or has another side effect."""
    return "c10d" in str(node.target) or "with_effects" in str(node.target)


def _check_no_backward(module: fx.GraphModule) -> None:
    """Raise if a graph that was never partitioned has a backward pass."""
    values = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(list(values))):
        raise InvalidProblem(
            "This backend does not let knaplab choose what to save, so the peak cannot be held: "
            "use 'inductor' or 'aot_eager', or kt.checkpoint."
        )


def _rehearse(compiled: Callable[..., Any], inputs: list[Any], mutated: list[fx.Node]) -> int:
    """Measure a compiled graph on detached inputs, so that no gradient, buffer or hook is hit."""
    device = device_of(tensors_in(inputs))
    written = {node.meta["val"].shape for node in mutated}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        leaf = value.detach().clone() if value.shape in written else value.detach()
        leaf.requires_grad_(value.requires_grad)
        return leaf if value.is_leaf else leaf.clone()

    def train(values: list[Any]) -> None:
        outputs = compiled(*values)
        loss_of(outputs).backward()

    with real_tensors(), keeping_random_state(device), torch.enable_grad():
        train([*map(stand_in, inputs)])  # A first run may tune kernels, with memory of its own.
        values = [*map(stand_in, inputs)]
        return peak_of(lambda: train(values), device)
