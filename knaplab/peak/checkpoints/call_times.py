"""The time that a checkpoint adds to each call of a block, in kernels and on the host."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints import prices
from knaplab.peak.checkpoints.prices import Prices, Work
from knaplab.peak.checkpoints.timeline import timeline_of
from knaplab.peak.checkpoints.trace import Trace


class CallTimes(NamedTuple):
    """The work of one call of a block.

    Attributes
    ----------
    plain, again
        That of both its passes with no checkpoint, and what a whole checkpoint adds.
    selective
        The host's time that any selective checkpoint adds to that.
    items
        Each item's name, the kernels' time that saving it spares, and the host's that it takes.
    """

    prices: Prices
    plain: Work
    again: Work
    selective: int
    items: tuple[tuple[str, int, int], ...]

    def added(self, kernels: int, host: int) -> int:
        """The nanoseconds by which some more work lengthens the step."""
        return self.prices.time(self.plain.plus(kernels, host)) - self.prices.time(self.plain)

    def gains(self) -> tuple[list[int], bool]:
        """The time that saving each item spares, and whether those times simply add up.

        On a GPU they do not if the host holds up some choices and not others.
        """
        spared, host = [item[1] for item in self.items], [item[2] for item in self.items]
        net = [max(0, a - b) for a, b in zip(spared, host, strict=True)]
        least = self.plain.plus(*self.again).plus(0, self.selective)
        if not self.prices.overlaps:
            return net, True
        if least.host >= least.kernels:  # Saving anything is slower than saving nothing.
            return [0] * len(net), True
        is_hidden = least.host + sum(host) <= least.kernels - sum(spared)
        return spared if is_hidden else net, is_hidden


def call_times_of(trace: Trace, *, is_checked: bool = True) -> list[CallTimes]:
    """The times of each call, under our checkpoint or under PyTorch's, which checks no values."""
    structure, kernels, dispatches = trace.structure, trace.kernel_times, trace.dispatches
    # A call's backward pass is taken to be in the same ratio to its forward pass as the step's.
    whole, forward = trace.work, slice(structure.backward_start)
    kernel_ratio = whole.kernels / max(1, kernels[forward].sum())
    host_ratio = whole.host / max(1, dispatches[forward].sum())
    saves = np.bincount(structure.saver + 1, minlength=len(structure.calls) + 1)[1:].tolist()
    found = []
    for call, span, saved in zip(structure.calls, timeline_of(structure).spans, saves, strict=True):
        own, by_module = slice(call.start, call.end), Counter[str]()
        for module, count in zip(structure.modules[own], dispatches[own].tolist(), strict=True):
            by_module[module] += count
        items = []
        for name, item in span.items.items():
            watched = by_module[structure.modules[item.operations[0]]]
            spared = int(kernels[item.operations].sum())
            items.append((name, spared, prices.ITEM + prices.ITEM_OPERATOR * watched))

        count, repeated = by_module.total(), slice(call.start, call.start + len(span.recomputation))
        plain = Work(int(kernel_ratio * kernels[own].sum()), int(host_ratio * count))
        host = trace.prices.dispatch * int(dispatches[repeated].sum())
        host += prices.CHECKPOINT_OPERATOR * count
        host += (prices.CHECKS + prices.CHECKED_TENSOR * saved) * is_checked
        again = Work(int(kernels[repeated].sum()), host)
        selective = prices.SELECTIVE_OPERATOR * count
        found.append(CallTimes(trace.prices, plain, again, selective, tuple(items)))
    return found
