"""Count the elements that enter a model's modules, and those that its operators make.

A traced pass and a real one are counted alike, so that a CPU can tell when a step has grown.
"""

import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.peak.checkpoints.trace import RESULTS, Elements, InputSizes
from knaplab.pytorch.measuring import graph_of
from knaplab.pytorch.private.eager import result_sizes, set_global_hook, tensors_held_by


class InputCounter:
    """Counts from its construction until `stop`. ``modules`` are a model's, by their paths.

    One global hook does it, as a hook on each module would have to be set in every step.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], repeats: Callable[[], int] = lambda: 1
    ) -> None:
        self._repeats = repeats  # The calls that the present one stands for.
        self._model, self._thread = modules[""], threading.get_ident()
        self._kinds = {id(module): kind_of_path(path) for path, module in modules.items() if path}
        self._sizes: InputSizes = {}
        # torch.compile's wrapper warns of any global hook.
        if not any(path.endswith("_orig_mod") for path in modules):
            set_global_hook(self._model, self._count)

    def stop(self) -> InputSizes:
        set_global_hook(self._model, None)
        return self._sizes

    def _count(self, module: nn.Module, args: Any, kwargs: Any, *_: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if kind := self._kinds.get(id(module)):
            is_simple = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
            tensors = args if is_simple else tensors_held_by((args, kwargs))
            sizes = [each.numel() for each in tensors if each.ndim]  # A scalar is no batch.
            largest, total = self._sizes.get(kind, Elements())
            self._sizes[kind] = Elements(
                max([largest, *sizes]), total + self._repeats() * sum(sizes)
            )


def count_results(losses: Sequence[Any], nodes: range, *, with_loss: bool) -> InputSizes:
    """Count the differentiable results of the pass that made some ``nodes``, and of its loss.

    Autograd's graph has their shapes, also where no module or no checkpoint keeps them.
    """
    graph = graph_of(*(loss for loss in losses if isinstance(loss, Tensor)))
    # The nodes that add up gradients have the largest number of all, which this leaves out.
    sizes = result_sizes(graph, range(nodes.start, sys.maxsize) if with_loss else nodes)
    return {RESULTS: Elements(max(sizes, default=0), sum(sizes))}


@cache
def kind_of_path(path: str) -> str:
    """Numbered modules count as one, so that rows may move from one expert to another."""
    return re.sub(r"\d+", "*", path)
