"""Every use of PyTorch's private API.

PyTorch's knapsack hook is not enough to keep gradients right: the partitioner redraws random
operations in plans that never reach the knapsack. So this module also wraps the step that chooses
what to save. The wrapper does nothing unless the configured solver is a `Chooser`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, cast
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from knaplab.errors import InvalidProblem

SUPPORTED = ("2.13", "2.14")
_ADVICE = (
    f"knaplab understands the memory planner of PyTorch {' and '.join(SUPPORTED)}, "
    f'not that of {torch.__version__}: pip install "torch>=2.13,<2.15"'
)
if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
    raise ImportError(_ADVICE)
try:
    from torch._dynamo import exc, pgo
    from torch._functorch import config, partitioners
    from torch._functorch._activation_checkpointing import knapsack
    from torch._functorch.partitioners import (
        MinCutOptions,
        NodeInfo,
        _size_of,
        choose_saved_values_set,
        estimate_runtime,
        get_default_op_list,
        must_recompute,
        solve_min_cut,
    )
    from torch._inductor import config as inductor_config
    from torch._inductor.custom_graph_pass import CustomKnapsackSolver
    from torch._inductor.fx_utils import get_node_storage
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
        FakeTensorMode,
        unset_fake_temporarily,
    )
    from torch.fx.experimental.symbolic_shapes import optimization_hint
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise ImportError(f"{_ADVICE} ({error})") from error

StockSolver = Callable[[list[float], list[float], float], tuple[float, list[int], list[int]]]
Backend = str | Callable[..., Any]

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

_NEVER_REACHES_BACKWARD = 10**9


def stock_solver(name: str) -> StockSolver:
    """Return PyTorch's own "dp", "hirschberg", "ilp" or "greedy" function, unchanged."""
    solvers: dict[str, StockSolver] = {
        "dp": knapsack.dp_knapsack,
        "hirschberg": knapsack.dp_knapsack_sliding_hirschberg,
        "ilp": knapsack.ilp_knapsack,
        "greedy": knapsack.greedy_knapsack,
    }
    if name not in solvers:
        raise ValueError(f"PyTorch has no solver {name!r}: choose from {', '.join(solvers)}.")
    return solvers[name]


def size_of(node: Node) -> int:
    """The bytes of a node's outputs."""
    return int(_size_of(node))


def runtime_of(node: Node) -> float:
    """What PyTorch believes that recomputing a node costs, in `runtime_unit`."""
    # PyTorch calls a solver with dispatch modes off. There the FLOP counter sees nothing, and the
    # operation would really run, on tensors that have no data.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
        return estimate_runtime(node)


def runtime_unit() -> str:
    """The unit of the runtime estimator in use, where it is known."""
    estimator = config.activation_memory_budget_runtime_estimator
    return "FLOPs" if estimator == "flops" else "ms" if estimator == "profile" else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """The arguments that an operator's node spells out, by name."""
    names = (argument.name for argument in node.target._schema.arguments)  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_checkpointed(node: Node) -> bool:
    """Whether the user's own checkpoint covers a node. PyTorch replays its random state."""
    return must_recompute(node)


def is_operator(node: Node) -> bool:
    """Whether a node calls one of PyTorch's own operators, and not a collective or custom one."""
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims")


def is_alias(node: Node) -> bool:
    """Whether a node's result shares the storage of its first argument."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return False
    returns = target._schema.returns
    return target is torch.ops.aten._unsafe_view.default or bool(returns and returns[0].alias_info)


def is_mutation(node: Node) -> bool:
    """Whether a node writes to its first argument."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists, dicts and Hugging Face outputs."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Copy a nested structure with each tensor replaced."""
    return tree_map_only(torch.Tensor, function, tree)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and other attributes."""
    return [module._parameters, module._buffers, vars(module)]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model inside `torch.compile`'s wrapper, whose own backend would win over ours."""
    return getattr(model, "_orig_mod", model)


def fake_mode() -> FakeTensorMode:
    """A mode in which tensors have a shape and a device, but no data."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def real_tensors() -> AbstractContextManager[Any]:
    """Leave the mode without data in which the compiler runs."""
    return unset_fake_temporarily()


def is_about_data(error: Exception) -> bool:
    """Whether an error says that code read the values of a fake tensor."""
    return isinstance(error, DataDependentOutputException | DynamicOutputShapeException)


@contextmanager
def forgetting_shapes() -> Iterator[None]:
    """Keep the shapes traced in here from making a later `torch.compile` dynamic."""
    with mock.patch.object(pgo, "_CODE_STATE", None):
        yield


@contextmanager
def compiling_for_a_peak() -> Iterator[None]:
    """Compile the backward pass now, not when it first runs, and free buffers when they die.

    Inductor otherwise holds a dead buffer for a later tensor of its size, which raises the peak.
    """
    with (
        config.patch(force_non_lazy_backward_lowering=True),
        inductor_config.patch(allow_buffer_reuse=False),
    ):
        yield


def is_profiling() -> bool:
    """Whether a profiler is running. Only one can."""
    return bool(torch._C._autograd._profiler_enabled())


def cpu_allocations(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation (positive) and release (negative) in a call, in order."""
    # The newer profiler writes to stderr each time that it starts and stops.
    profiler, autograd = torch._C._profiler, cast(Any, torch._C._autograd)
    only_memory = False, True, False, False, False
    autograd._enable_profiler_legacy(
        profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, *only_memory, profiler._ExperimentalConfig()
        )
    )
    try:
        run()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]


class NotOneGraph(Exception):
    """Dynamo met a graph break, or will compile no more graphs for this model."""


@contextmanager
def one_graph() -> Iterator[None]:
    """Keep DDP from splitting a graph, and raise a backend's own error without Dynamo's wrapper."""
    try:
        with torch._dynamo.config.patch(optimize_ddp=False):
            yield
    except exc.BackendCompilerFailed as error:
        if type(error.inner_exception).__module__.startswith("knaplab"):
            raise error.inner_exception from None
        raise
    except exc.FailOnRecompileLimitHit as error:
        limit = torch._dynamo.config.recompile_limit
        raise NotOneGraph(
            f"it has met over {limit} kinds of input, and each needs a plan of its own. Pad the "
            "inputs to fewer shapes, or raise torch._dynamo.config.recompile_limit."
        ) from error
    except (exc.Unsupported, exc.UserError) as error:
        raise NotOneGraph(
            f"it breaks the graph ({str(error).splitlines()[0]}). Remove the break, which the "
            "error above locates, or use budget=."
        ) from error


class JointGraph:
    """One graph's forward and backward pass, before they are cut apart.

    A *cut* is the list of nodes that the forward pass hands to the backward pass.
    """

    def __init__(self, graph: Graph, info: NodeInfo) -> None:
        self.graph, self.info = graph, info
        self.inputs: list[Node] = info.inputs
        self.forward: list[Node] = [n for n in info.required_fw_nodes if n.op == "call_function"]
        self._input_storages = {get_node_storage(node) for node in self.inputs} - {None}
        for node in self._readers_of_overwritten_inputs():
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def _readers_of_overwritten_inputs(self) -> list[Node]:
        """Recomputed, these would see a buffer's new value, as in spectral norm.

        Batch norm writes to its statistics but does not use them, so it is safe to recompute.
        """
        writes = [node for node in self.forward if node.target is torch.ops.aten.copy_.default]
        overwritten = {get_node_storage(node) for node in writes} & self._input_storages
        return [
            node
            for node in self.forward
            if any(get_node_storage(source) in overwritten for source in node.all_input_nodes)
            if get_node_storage(node) not in overwritten and self.feeds_backward(node)
            if "batch_norm" not in str(node.target) and not must_recompute(node)
        ]

    @property
    def backward(self) -> set[Node]:
        """The nodes that only the backward pass can run, with the gradients that it is given."""
        return set(self.info.tangents_closure)

    @property
    def parameters(self) -> list[Node]:
        """The inputs that are parameters or buffers."""
        return list(self.info.static_lifetime_input_nodes)

    def returned(self) -> tuple[list[Node], list[Node]]:
        """What the forward pass returns, and the gradients that the backward pass returns."""
        nodes, gradients = self.graph.output_node().all_input_nodes, self.info.required_bw_nodes
        return [n for n in nodes if n not in gradients], [n for n in nodes if n in gradients]

    def feeds_backward(self, node: Node) -> bool:
        """Whether the backward pass depends on a forward node."""
        return bool(node.dist_from_bw < _NEVER_REACHES_BACKWARD)  # type: ignore[attr-defined]

    def protect(self, nodes: Iterable[Node]) -> None:
        """Let no cut recompute these nodes, unless the knapsack gives them up as items."""
        kinds = get_default_op_list()
        for node in nodes:
            if not (kinds.is_random(node) or kinds.is_compute_intensive(node)):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    @property
    def pinned(self) -> list[Node]:
        """The nodes that are saved under any budget, such as collectives."""
        return [n for n in self.forward if _is_pinned(n) and self.feeds_backward(n)]

    def bytes_of(self, cut: Iterable[Node]) -> int:
        """The activation memory of a cut: each storage once, and no inputs."""
        sizes = {
            get_node_storage(node): optimization_hint(value.untyped_storage().nbytes(), 4096)
            for node in cut
            if isinstance(value := node.meta.get("val"), torch.Tensor) and get_node_storage(node)
        }
        return sum(size for storage, size in sizes.items() if storage not in self._input_storages)

    def span_of(self, cut: Iterable[Node]) -> int:
        """A cut's size as PyTorch counts it: less all the inputs, even those that it drops."""
        return sum(map(size_of, cut)) - sum(map(size_of, self.inputs))

    def stock_cut(self, share: float) -> list[Node]:
        """PyTorch's choice at an ``activation_memory_budget``. It may call the solver."""
        return choose_saved_values_set(self.graph, self.info, share)

    def stock_cuts(
        self, shares: Iterable[float], flops: Callable[[Node], int] | None = None
    ) -> dict[float, list[Node]]:
        """PyTorch's own choice at each share, by its default solver.

        Given ``flops``, it uses those prices, and takes attention on the CPU to be costly.
        """
        solved: dict[object, Any] = {}

        def solve_once(joint: Any, info: Any, options: Any, allowed: Any = None) -> Any:
            # Every budget starts with the same three cuts.
            key = repr(options), frozenset(allowed or ())
            if key not in solved:
                solved[key] = solve_min_cut(joint, info, options, allowed)
            return solved[key]

        changes: dict[str, Any] = {"solve_min_cut": solve_once}
        if flops:
            kinds = get_default_op_list()
            fair = replace(
                kinds, compute_intensive_ops=kinds.compute_intensive_ops | {CPU_ATTENTION}
            )
            changes["get_default_op_list"] = lambda: fair
            changes["estimate_runtime"] = lambda node: max(flops(node), 1)
        with (
            mock.patch.multiple(partitioners, **changes),
            config.patch(activation_memory_budget_solver="dp"),
        ):
            return {share: list(self.stock_cut(share)) for share in shares}

    @cached_property
    def fastest_cut(self) -> list[Node]:
        """What PyTorch saves when it has no budget."""
        return self.stock_cut(1)

    @property
    def full_memory(self) -> int:
        """The bytes that a share of 1 stands for. PyTorch ignores shares where this is 0."""
        return max(self.span_of(self.fastest_cut), 0)

    def cheap_cuts(self) -> Iterator[list[Node]]:
        """The cuts that recompute no knapsack item, from the fastest to the smallest."""
        yield self.fastest_cut
        yield self._min_cut(allowlist=config.ban_recompute_not_in_allowlist)[0]
        yield self.cut_with_all_items

    @property
    def cut_with_all_items(self) -> list[Node]:
        """The smallest cut that recomputes no knapsack item."""
        return self._cut_and_bans[0]

    @property
    def items(self) -> list[Node]:
        """The nodes that PyTorch offers to its knapsack, in its order."""
        offered = [
            node
            for node in self._cut_and_bans[1]
            if node.op == "call_function" and self.feeds_backward(node) and not _is_pinned(node)
            if get_node_storage(node) not in self._input_storages
        ]
        return sorted(offered, key=size_of, reverse=True)

    def cut_without(self, items: Collection[Node]) -> list[Node]:
        """PyTorch's cut once it may recompute these items."""
        return self._min_cut(items)[0]

    @cached_property
    def _cut_and_bans(self) -> tuple[list[Node], Iterable[Node]]:
        return self._min_cut()

    def _min_cut(
        self, recomputable: Any = None, *, allowlist: bool = False
    ) -> tuple[list[Node], Iterable[Node]]:
        options = MinCutOptions(
            ban_if_used_far_apart=False,
            ban_if_long_fusible_chains=False,
            ban_if_materialized_backward=False,
            ban_if_not_in_allowlist=allowlist,
            ban_if_reduction=config.ban_recompute_reductions,
        )
        return solve_min_cut(self.graph, self.info, options, recomputable)


def _is_pinned(node: Node) -> bool:
    return node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE


class Chooser(CustomKnapsackSolver):
    """A knapsack solver that is asked about every graph, at every budget."""

    @abstractmethod
    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        """Return what to save, given the ``activation_memory_budget`` in force."""

    def __call__(
        self,
        memory: list[float],
        joint_graph: Graph,
        max_memory: float,
        node_info: Any,
        all_recomputable_banned_nodes: list[Node],
    ) -> tuple[list[int], list[int]]:
        """Answer the knapsack of `JointGraph.stock_cut` as PyTorch's default solver does."""
        runtimes = [runtime_of(node) for node in all_recomputable_banned_nodes]
        return stock_solver("dp")(memory, runtimes, max_memory)[1:]

    def uuid(self) -> str | None:
        """Have no cache key, so that no cached plan can stand in for this one."""
        return None


def _choose_cut(joint_graph: Graph, node_info: NodeInfo, memory_budget: float = 1) -> list[Node]:
    planner: object = config.activation_memory_budget_solver
    if isinstance(planner, Chooser) and 0 <= memory_budget <= 1:
        return planner.choose_cut(JointGraph(joint_graph, node_info), memory_budget)
    return choose_saved_values_set(joint_graph, node_info, memory_budget)


partitioners.choose_saved_values_set = _choose_cut


class PlannedBackend:
    """A `torch.compile` backend whose planner and budget apply to its own graphs only.

    It skips the cache of partitioned graphs, so the planner sees every graph. Inductor's cache of
    kernels still applies: its key is the graphs that the plan gives.
    """

    def __init__(
        self, backend: Backend, planner: Chooser, share: float = 1.0, **options: Any
    ) -> None:
        settings = options.get("mode"), options.get("options"), options.get("dynamic")
        known = torch.compiler.list_backends(exclude_tags=())
        if isinstance(backend, str) and backend not in known:
            raise InvalidProblem(
                f"backend is {backend!r}: give one such as 'inductor' or 'aot_eager'."
            )
        self._compile: Any = (
            torch._TorchCompileInductorWrapper(*settings)
            if backend == "inductor"
            else torch._TorchCompileWrapper(backend, *settings)
        )
        self._settings = {
            "activation_memory_budget": share,
            "activation_memory_budget_solver": planner,
            "enable_autograd_cache": False,
            "enable_remote_autograd_cache": False,
        }
        # Isolated, so that trying many budgets does not use up the model's recompile limit.
        self._options: dict[str, Any] = {"isolate_recompiles": True} | options
        self.__name__ = f"knaplab_{self._compile.compiler_name}"

    def __call__(self, module: GraphModule, inputs: list[Any], **_: Any) -> Any:
        with config.patch(self._settings):
            return self._compile(module, inputs)

    def compile(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``torch.compile(model)`` with this backend and its options."""
        return torch.compile(model, backend=self, **self._options)

    def reset(self) -> None:
        """Pass `torch.compiler.reset` on, which frees CUDA graphs."""
        self._compile.reset()
