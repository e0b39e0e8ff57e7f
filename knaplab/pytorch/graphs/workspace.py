"""The workspaces of a graph's nodes."""

import torch
from torch import Tensor, fx

from knaplab.pytorch.graphs.nodes import outputs_of
from knaplab.pytorch.measuring import device_of
from knaplab.pytorch.private.fakes import real_tensors
from knaplab.pytorch.private.hollow import layout_of
from knaplab.pytorch.private.nodes import is_operator
from knaplab.pytorch.workspace import can_run_on_zeros, estimated_workspace, peak_on_zeros


class Workspaces:
    """Finds a node's workspace by running it on zeros, once for each operator and layout."""

    def __init__(self) -> None:
        self._peaks: dict[str, int | None] = {}

    def __call__(self, node: fx.Node) -> int:
        """The bytes that a node allocates beyond the results that are used."""
        values = (result.meta.get("val") for result in outputs_of([node]))
        results = [value for value in values if isinstance(value, Tensor)]
        inputs = [arg.meta.get("val") for arg in node.all_input_nodes]
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if not (results and is_operator(node) and can_run_on_zeros(node.target)):
            return 0
        sizes = (size for tensor in tensors + results for size in tensor.shape)
        if len(tensors) < len(inputs) or any(isinstance(size, torch.SymInt) for size in sizes):
            return 0
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda a: layout_of(a.meta["val"]))
        key = repr((node.target, args, kwargs))
        if key not in self._peaks:
            with real_tensors():
                self._peaks[key] = peak_on_zeros(node.target, args, kwargs, device_of(results))
        made, peak = sum(result.untyped_storage().nbytes() for result in results), self._peaks[key]
        return (
            estimated_workspace(str(node.target), tensors, made)
            if peak is None
            else max(peak - made, 0)
        )
