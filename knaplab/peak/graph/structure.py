"""What module paths tell about a step: its blocks, and the tensors that layers have in common."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from knaplab.peak.arrays import Ints, Mask
from knaplab.peak.graph.plan import Plan, plan_of
from knaplab.peak.graph.step import Step

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def any_layer(path: str) -> str:
    """A module path without its numbers: "layers.*.mlp"."""
    return _INDEX.sub("*", path)


def twins(step: Step) -> Ints:
    """Link each tensor to the same tensor of the layer before (row 0) and after (row 1), or -1."""
    links = np.full((2, len(step.size)), -1, np.int64)
    seen: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str, int, int], int] = {}
    for tensor, op in enumerate(step.producer):
        if op >= step.first_backward:
            break
        module, name = step.modules[op], step.ops[op]
        seen[module, name] += 1
        role = any_layer(module), name, seen[module, name], step.size[tensor]
        if role in latest:
            links[0, tensor], links[1, latest[role]] = latest[role], tensor
        latest[role] = tensor
    return links


def cuts(step: Step) -> list[Mask]:
    """Saved sets that cut the step at its blocks, for each depth of numbered modules.

    The last one cuts at even intervals, for a model whose modules have no numbers.
    """
    depth = max(len(_INDEX.findall(module)) for module in step.modules)
    divisions: list[Sequence[object]] = [_prefixes(step.modules, n + 1) for n in range(depth)]
    length = math.isqrt(4 * step.first_backward) + 1
    divisions.append([1 + op // length for op in range(len(step.ops))])
    return [_boundaries(step, blocks) for blocks in divisions]


def checkpoint_blocks(step: Step) -> Plan | None:
    """Simulate a checkpoint around each block, or return None for a step without blocks."""
    blocks = blocks_of(step.modules)
    return plan_of(step, _boundaries(step, blocks)) if any(blocks) else None


def blocks_of(modules: Sequence[str]) -> list[str]:
    """The block that holds each module path, or "".

    Blocks are the outermost numbered modules or, where those are only stages that hold nothing
    but more numbered modules, as in a ResNet, the ones inside.
    """
    outer, inner = _prefixes(modules, 1), _prefixes(modules, 2)
    are_stages = all(deep != block for deep, block in zip(inner, outer, strict=True) if block)
    return inner if are_stages else outer


def _prefixes(modules: Sequence[str], depth: int) -> list[str]:
    """Each path up to its ``depth``-th number, or its last if it has fewer."""
    ends = ([0, *(match.end() for match in _INDEX.finditer(path))] for path in modules)
    return [path[: end[: depth + 1][-1]] for path, end in zip(modules, ends, strict=True)]


def _boundaries(step: Step, blocks: Sequence[object]) -> Mask:
    """The tensors that are made outside every block, or that leave the block that made them."""
    kept = np.array([not blocks[op] for op in step.producer], np.bool_)
    for op in range(step.first_backward):
        if not step._graph.movable[op]:
            for tensor in step.reads[op]:
                kept[tensor] |= blocks[op] != blocks[step.producer[tensor]]
    return kept & ~step._graph.movable[step._graph.producer]
