"""`torch.compile` with settings that apply to one model, and the module that wraps the result."""

import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo import exc, pgo
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch._inductor import config as inductor_config
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from knaplab.errors import InvalidProblem
from knaplab.pytorch.private.partitioner import BUFFERS, Buffers, Chooser

Backend = str | Callable[..., Any]

_LOGGING = ("debug", "info", "warning", "error", "critical", "log", "warning_once", "info_once")
_ANY_NUMBER = 10**6


@contextmanager
def forgetting_shapes() -> Iterator[None]:
    """Keep the shapes traced in here from making a later `torch.compile` dynamic."""
    with mock.patch.object(pgo, "_CODE_STATE", None):
        yield


@contextmanager
def compiling_for_a_peak() -> Iterator[None]:
    """Compile the backward pass now, not when it first runs, and free buffers when they die.

    Inductor otherwise holds a dead buffer for a later tensor of its size, which raises the peak.
    It would also overwrite saved tensors, so that ``retain_graph`` could not work.
    """
    with (
        config.patch(force_non_lazy_backward_lowering=True),
        inductor_config.patch(allow_buffer_reuse=False),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_, **__: []),
    ):
        yield


class NotOneGraph(Exception):
    """Dynamo met a graph break, or a size that depends on the data."""


@contextmanager
def one_graph() -> Iterator[None]:
    """Keep DDP and logging from splitting a graph, and allow a graph for every shape.

    A backend's own error is raised without Dynamo's wrapper.
    """
    dynamo = torch._dynamo.config
    # transformers adds warning_once to the class. Dynamo can defer a function, but not a method.
    methods = {getattr(logging.Logger, name, None) for name in _LOGGING} - {None}
    functions = {print, warnings.warn, *(getattr(logging, name) for name in _LOGGING[:5])}
    try:
        with (
            mock.patch.object(logging.getLogger, "_dynamo_marked_constant", True, create=True),
            dynamo.patch(
                optimize_ddp=False,
                recompile_limit=_ANY_NUMBER,
                accumulated_recompile_limit=_ANY_NUMBER,
                ignore_logging_functions=dynamo.ignore_logging_functions | methods,
                reorderable_logging_functions=dynamo.reorderable_logging_functions | functions,
            ),
        ):
            yield
    except (exc.BackendCompilerFailed, GuardOnDataDependentSymNode) as error:
        inner = getattr(error, "inner_exception", error)
        if type(inner).__module__.startswith("knaplab"):
            raise inner from None
        if isinstance(inner, GuardOnDataDependentSymNode):
            cause = "a tensor's size is not fixed, because it depends on the data"
            raise NotOneGraph(cause) from error
        raise
    except (exc.Unsupported, exc.UserError) as error:
        raise NotOneGraph(f"it breaks the graph ({str(error).splitlines()[0]})") from error


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


class PlannedBackend:
    """A `torch.compile` backend whose chooser and budget apply to its own graphs only.

    It skips the cache of partitioned graphs, so the chooser sees every graph. Inductor's cache of
    kernels still applies: its key is the graphs that the plan gives.
    """

    def __init__(
        self, backend: Backend, chooser: Chooser | None, share: float = 1.0, **options: Any
    ) -> None:
        settings = options.get("mode"), options.get("options"), options.get("dynamic")
        if isinstance(backend, str) and backend not in torch.compiler.list_backends(
            exclude_tags=()
        ):
            raise InvalidProblem(
                f"backend is {backend!r}: give one such as 'inductor' or 'aot_eager'."
            )
        self._compile: Any = (
            torch._TorchCompileInductorWrapper(*settings)
            if backend == "inductor"
            else torch._TorchCompileWrapper(backend, *settings)
        )
        self._chooser = chooser
        self._settings = {
            "activation_memory_budget": share,
            "enable_autograd_cache": False,
            "enable_remote_autograd_cache": False,
        }
        # Isolated, so that trying many budgets does not use up the model's recompile limit.
        self._options: dict[str, Any] = {"isolate_recompiles": True} | options
        self.__name__ = f"knaplab_{self._compile.compiler_name}"

    def __call__(self, module: GraphModule, inputs: list[Any], **_: Any) -> Any:
        return self.compile_graph(module, inputs, self._chooser)

    def compile_graph(self, module: GraphModule, inputs: list[Any], chooser: Chooser | None) -> Any:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        buffers = Buffers({n for n, name in enumerate(names) if "_buffers_" in name}, set())
        token = BUFFERS.set(buffers)
        try:
            with config.patch(self._settings | {"activation_memory_budget_solver": chooser}):
                compiled = self._compile(module, inputs)
        finally:
            BUFFERS.reset(token)

        def with_copies(*values: Any) -> Any:
            copied = (v.clone() if n in buffers.to_copy else v for n, v in enumerate(values))
            return compiled(*copied)

        return with_copies if buffers.to_copy else compiled

    def compile(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``torch.compile(model)`` with this backend and its options."""
        return torch.compile(model, backend=self, **self._options)

    def reset(self) -> None:
        """Pass `torch.compiler.reset` on, which frees CUDA graphs."""
        self._compile.reset()


class Wrapper(nn.Module):
    """What `compile` returns. Call it like the model, whose attributes it passes on.

    The original is ``model``: save that one's ``state_dict``. The wrapper can load either's.
    """

    def __init__(self, model: Callable[..., Any], *settings: Any) -> None:
        """``settings`` are the subclass's other arguments, from which a copy is made."""
        super().__init__()
        self.model, self._settings = model, settings
        self.training = getattr(model, "training", True)
        # Trainers read the signature, to learn which columns of their data the model takes.
        forward = self.forward = functools.partial(type(self).forward, self)
        with suppress(TypeError, ValueError):
            vars(forward)["__signature__"] = inspect.signature(getattr(model, "forward", model))

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """A copy wraps a copy of the model, and compiles anew."""
        return type(self), (self.model, *self._settings)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Also accept the model's own keys, which lack the wrapper's prefix "model."."""
        own = self.model.state_dict() if isinstance(self.model, nn.Module) else {}
        inner = f"{prefix}model."
        if sum(prefix + key in state for key in own) > sum(inner + key in state for key in own):
            mine = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            state |= {inner + key.removeprefix(prefix): each for key, each in mine.items()}
        super()._load_from_state_dict(state, prefix, *others)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model":
                raise
            return getattr(self.model, name)
