"""`torch.compile` with settings that belong to one model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc, pgo
from torch._functorch import config
from torch._inductor import config as inductor_config
from torch.fx import GraphModule

from knaplab.errors import InvalidProblem
from knaplab.pytorch.private.partitioner import Chooser

Backend = str | Callable[..., Any]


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


class PlannedBackend:
    """A `torch.compile` backend whose chooser and budget apply to its own graphs only.

    It skips the cache of partitioned graphs, so the chooser sees every graph. Inductor's cache of
    kernels still applies: its key is the graphs that the plan gives.
    """

    def __init__(
        self, backend: Backend, chooser: Chooser, share: float = 1.0, **options: Any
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
            "activation_memory_budget_solver": chooser,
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
