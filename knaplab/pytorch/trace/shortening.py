"""Trace a step with one layer of each kind, and repeat those layers to get the whole step.

Each way to split a step needs a trace of its own. This makes their cost independent of the depth.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from torch import nn

from knaplab.peak.checkpoints.choices import Chunks, Splits, Tiles
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import Elements, InputSizes, Trace, largest_of
from knaplab.peak.fit.template import Part, joined
from knaplab.pytorch import stand_ins
from knaplab.pytorch.private.eager import hook_tables, tensors_in
from knaplab.pytorch.trace.module_inputs import kind_of_path
from knaplab.pytorch.trace.symbolic import NoFormula, sized_parts_of
from knaplab.pytorch.trace.traced_pass import TracedPass

T = TypeVar("T")
RunPass = Callable[[list[str], Splits], tuple[TracedPass, Trace]]

_NUMBERING = ("idx", "index", "_id")  # Endings of the attributes in which a layer has its number.


def samples_of(done: TracedPass) -> dict[str, str]:
    """For each block that ran, the first that has the same modules and runs the same operators.

    The very first block stands for no other, as its input may need no gradient.
    """
    operations, ran = done.recorder.operations, defaultdict(list)
    for call in done.recorder.calls:
        ran[done.paths[call.block]].append(
            tuple(op.key for op in operations[call.start : call.end])
        )
    first: dict[object, str] = {}
    return {
        path: first.setdefault((number > 0, *keys, _settings(done.model.get_submodule(path))), path)
        for number, (path, keys) in enumerate(ran.items())
    }


def _settings(block: nn.Module) -> tuple[object, ...]:
    """What could make a block treat fewer rows differently, or have another backward pass."""
    return tuple(
        (
            name,
            type(module),
            *map(len, hook_tables(module)),
            *(weight.requires_grad for weight in module.parameters(recurse=False)),
            *(
                pair
                for pair in _plain_attributes(module).items()
                if not pair[0].endswith(_NUMBERING)
            ),
            *(value.__code__ for value in vars(module).values() if isinstance(value, FunctionType)),
        )
        for name, module in block.named_modules()
    )


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}


def _layers_in(samples: Collection[str]) -> list[str]:
    """The longest list of blocks that ran in the order of their numbers."""
    lists = defaultdict(list)
    for path in samples:
        lists[path.rpartition(".")[0]].append(path)
    ordered = (
        paths
        for parent, paths in lists.items()
        if parent and paths == [f"{parent}.{number}" for number in range(len(paths))]
    )
    return max(ordered, key=len, default=[])


class _Skipped(nn.Module):
    """Takes a layer's place, and passes its input on: alone, or in a tuple of some ``length``."""

    def __init__(self, layer: nn.Module, length: int | None) -> None:
        super().__init__()
        vars(self).update(_plain_attributes(layer), _length=length)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        hidden, length = tensors_in((args, kwargs))[0], vars(self)["_length"]
        return hidden if length is None else (hidden, *[None] * (length - 1))


class Shortener:
    """Leaves a model with one layer of each kind. ``whole`` is the trace of the pass ``done``.

    ``keeps_last`` is for a last layer that takes its gradient from the head in another way than
    the rest do. The constructor raises `NoFormula` if the model has no list of layers that repeat.
    """

    def __init__(
        self, done: TracedPass, samples: dict[str, str], whole: Trace, keeps_last: bool
    ) -> None:
        self._model, self.whole, self.layers = done.model, whole, _layers_in(samples)
        self.sample_of = {path: samples[path] for path in self.layers}
        self.sample_of |= {path: path for path in self.layers[-1:] if keeps_last}
        self.kept = list(dict.fromkeys(self.sample_of.values()))
        if len(self.kept) >= len(self.layers) or not set(self.kept) <= set(self.layers):
            raise NoFormula("no layer repeats")
        self._lengths = {p: done.returned[p] for p in self.layers if p not in self.kept}
        self.paths = [path for path in done.paths if path not in self._lengths]

    def run(self, work: Callable[[], T]) -> T:
        """Call ``work`` on the shortened model. Other threads still see all of it."""
        layers = self._model.get_submodule(self.layers[0].rpartition(".")[0])
        skipped: dict[str, nn.Module] = {
            path.rpartition(".")[2]: _Skipped(self._model.get_submodule(path), length)
            for path, length in self._lengths.items()
        }
        return stand_ins.with_children(layers, skipped, work)


class ShortStep:
    """One step's traces, put together from passes through a shortened model.

    ``run`` runs such a pass. The constructor and `trace` raise `NoFormula` if the layers do not
    simply follow one another.
    """

    def __init__(self, shortener: Shortener, run: RunPass) -> None:
        self.shortener, self._run = shortener, run
        self._layers, self._sample_of = shortener.layers, shortener.sample_of
        self._frames: dict[Chunks | None, tuple[Part, Part, Trace]] = {}
        self._parts: dict[tuple[str, tuple[Any, ...]], Part] = {}  # By a sample and its tiles.
        self._inputs: InputSizes = {}  # The most in any pass so far.
        self._add_pass(Splits())

    def _add_pass(self, splits: Splits) -> None:
        done, trace = self.shortener.run(partial(self._run, self.shortener.paths, splits))
        if not done.is_shape_only:  # With data, a skipped layer could change what later ones do.
            raise NoFormula("it reads its data")
        root, *layers, head = sized_parts_of(done, trace, self.shortener.kept)
        self._frames.setdefault(splits.chunks, (root, head, trace))
        tiles = {each.block: each[1:] for each in splits.tiles}
        for path, part in zip(self.shortener.kept, layers, strict=True):
            self._parts.setdefault((path, tiles.get(path, ())), part)
        self._inputs = largest_of(self._inputs, trace.inputs)

    def trace(self, splits: Splits) -> Trace:
        """The whole step with some splits. Only parts that no earlier pass had are traced."""
        tiles = {each.block: each[1:] for each in splits.tiles}
        if tiles.keys() - set(self._layers):
            raise NoFormula("other blocks have tiles")
        wanted = [(self._sample_of[path], tiles.get(path, ())) for path in self._layers]
        while splits.chunks not in self._frames or set(wanted) - self._parts.keys():
            missing = {path: own for path, own in wanted if (path, own) not in self._parts}
            chunks = None if splits.chunks in self._frames else splits.chunks
            self._add_pass(Splits(chunks, tuple(Tiles(p, *t) for p, t in missing.items() if t)))
        root, head, short = self._frames[splits.chunks]
        return self._expanded(short, [root, *map(self._parts.__getitem__, wanted), head])

    def _expanded(self, short: Trace, parts: Sequence[Part]) -> Trace:
        """Join parts. The blocks and the weights are those of the whole model, in its order."""
        real, was = self.shortener.whole, self.shortener.whole.structure
        steps = joined(parts, was.device, was.autocast, was.digest)
        number = {block.path: n for n, block in enumerate(was.blocks)}
        own = {block.path: block for block in steps.structure.blocks}
        structure = replace(
            steps.structure,
            blocks=tuple(own[path] for path in number),
            calls=tuple(
                call._replace(block=number[steps.structure.blocks[call.block].path])
                for call in steps.structure.calls
            ),
            resident_block=was.resident_block,
            resident_width=was.resident_width,
            resident_trains=was.resident_trains,
        )
        sizes = steps.sizes({})
        order = list(map(list(own).index, number))
        sides = np.cumsum([sum(count for _, count in block.arguments) for block in own.values()])
        dimensions = np.split(sizes.dimensions, sides)
        sizes = sizes._replace(
            resident=real.sizes.resident,
            overhead=sizes.overhead[order],
            dimensions=np.concatenate([dimensions[n] for n in order]),
        )
        return short._replace(structure=structure, sizes=sizes, inputs=None)

    def inputs_beside(self, whole: InputSizes) -> InputSizes:
        """The modules' inputs in the whole step, with what any of the splits so far adds."""
        unsplit, in_layers = self._frames[None][2].inputs or {}, kind_of_path(self._layers[0])
        inputs = {}
        for kind, (largest, total) in self._inputs.items():
            added = total - unsplit.get(kind, Elements()).total
            added *= len(self._layers) if kind.startswith(in_layers) else 1
            inputs[kind] = Elements(largest, whole.get(kind, Elements()).total + added)
        return largest_of(whole, inputs)

    def reproduces_whole(self) -> bool:
        """Whether its layers, repeated, give the operations and the memory of the whole pass."""
        whole = self.shortener.whole
        ours, real = (Planner(trace, Loop()) for trace in (self.trace(Splits()), whole))
        return (
            ours.trace.structure.ops == whole.structure.ops
            and ours.trace.structure.blocks == whole.structure.blocks
            and np.array_equal(ours.trace.structure.is_savable, whole.structure.is_savable)
            and all(  # At the very end, joined parts still hold the loss's own gradient.
                np.array_equal(ours.usage(choices).total[:-1], real.usage(choices).total[:-1])
                for choices in (real.no_checkpoints, real.every_block)
            )
        )
