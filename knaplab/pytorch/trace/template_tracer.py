"""Build a configuration's model on the meta device, and trace it: plainly, or as a template."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.choices import CannotSplit, Chunks, Splits, Splittable, Tiles
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import ESTIMATED, OUTSIDE, Trace
from knaplab.peak.fit.configuration import Config, Quantization, quantization_of
from knaplab.peak.fit.question import PADDED, PRECISIONS, Variant
from knaplab.peak.fit.template import CHUNK, MORE_CHUNKS, MORE_TILES, ROUTING, TILE, Part, Template
from knaplab.pytorch import building
from knaplab.pytorch.building import Stack
from knaplab.pytorch.gpu_kernels import GpuKernels
from knaplab.pytorch.huggingface import attention_of
from knaplab.pytorch.trace import images
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import block_paths
from knaplab.pytorch.trace.recorder import Operation
from knaplab.pytorch.trace.row_independence import Surveyor
from knaplab.pytorch.trace.signing import signature_of
from knaplab.pytorch.trace.symbolic import NoFormula, Primes, parts_of
from knaplab.pytorch.trace.traced_pass import Prepare, TracedPass
from knaplab.pytorch.trace.tracing import ReadsData, preparing, traced_pass

_ANY_DROPOUT, _MOST_OPERATIONS = 0.1, 300_000
_IDS = re.compile("token_i|label2id")  # Fields whose numbers are names, not sizes.


class Shape(NamedTuple):
    batch: int
    tokens: int


class Tracer:
    """Traces one configuration's model.

    ``keep`` chooses the layers of a shortened model. ``widths`` replace the configuration's, after
    transformers has checked those.
    """

    def __init__(
        self,
        fields: Config,
        variant: Variant,
        rank: int,
        keep: Callable[[Stack], list[int]] | None = None,
        widths: Mapping[str, int] | None = None,
    ) -> None:
        self.config, stacks = building.config_of(fields), list[Stack]()
        vars(self.config).update(widths or {})
        self._dtype = building.weights_dtype(variant.precision, rank)

        def edit(model: torch.nn.Module) -> None:
            images.take_images_at_once(model, variant)
            names_a_layer = re.search(r"\b\d+\b", variant.targets)  # Shortening would renumber it.
            if keep and not names_a_layer and (stack := Stack(model)).layers:
                stack.keep(keep(stack))
                stacks.append(stack)

        quantization = quantization_of("", fields) or Quantization()
        with torch.device("meta"):
            self.model = building.build(
                self.config,
                variant.precision,
                rank,
                targets=variant.targets,
                dropout=_ANY_DROPOUT * variant.has_dropout,
                quantization=quantization if variant.is_quantized else None,
                edit=edit,
            )
        self.stack = stacks[0] if stacks else None
        names = {module: path for path, module in self.model.named_modules()}
        self.layers = [names[layer] for layer in self.stack.modules] if self.stack else []
        # A layer that is left alone of its class is still one block, as in the whole model.
        outer = (
            next((layer for layer in self.layers if path.startswith(f"{layer}.")), path)
            for path in block_paths(self.model, None)
        )
        self.paths = list(dict.fromkeys(outer))

    def trace(self, variant: Variant, shape: Shape, splits: Splits) -> Trace:
        """A plain trace. It leaves out the scales of 4-bit weights."""
        return self._pass(variant, shape, preparing(self.model, self.paths, splits)).trace([])

    def survey(self, variant: Variant, shape: Shape) -> Splittable:
        """Find what can be split. Only repeated layers get tiles, so a vision tower has none."""
        surveyor = Surveyor(self.model, self.paths, {path: path for path in self.layers})
        self._pass(variant, shape, surveyor.attach)
        found = surveyor.survey()
        parts = {path: own for path, own in found.parts.items() if path in self.layers}
        rows = shape.batch * shape.tokens if variant.images else found.part_rows
        return found._replace(parts=parts, part_rows=rows)

    def template(
        self, variant: Variant, shape: Shape, primes: Primes, survey: Splittable
    ) -> Template:
        """Make a template. ``primes`` must name the shape, the rank and any widths."""
        done = self._pass(variant, shape, lambda _: ())
        whole = list(map(_with_scales, parts_of(done, self.layers, primes, {})))
        has_experts = any("grouped_mm" in op for part in whole for op in part.ops)
        step = signature_of(list(self.model.modules()), self._batch(variant, shape), Loop(), [])
        template = Template(
            whole,
            split=whole,
            head="",
            obstacle=survey.obstacle or "its chunks follow no formula",
            head_rows=primes.formula([survey.rows]),
            tiled=[[] for _ in whole],
            tiled_rows=primes.formula([survey.part_rows]),
            device=done.kernels,
            autocast=done.autocast,
            attention=attention_of(self.model),
            arguments=step.arguments,
            shapes={
                name: [primes.formula([side]) for side in sides]
                for name, sides in (step.shapes or {}).items()
            },
            notes=[ESTIMATED, *[ROUTING] * has_experts],
        )
        for head, tiled in ((survey.head, survey.parts), (survey.head, {}), ("", survey.parts)):
            with suppress(CannotSplit, NoFormula):
                allowed = survey._replace(head=head, parts=tiled)
                return self._with_split(template, variant, shape, Primes([], primes), allowed)
        return template

    def _with_split(
        self, template: Template, variant: Variant, shape: Shape, primes: Primes, survey: Splittable
    ) -> Template:
        """Trace two pieces of unequal, prime sizes."""
        pieces, chunks, tiles = {}, None, tuple[Tiles, ...]()
        if survey.head:
            pieces[MORE_CHUNKS] = primes.halve(CHUNK, survey.rows)
            chunks = Chunks(survey.head, pieces[MORE_CHUNKS][0], 2)
        if survey.parts:
            pieces[MORE_TILES] = primes.halve(TILE, survey.part_rows)
            count: Any = Fraction(survey.part_rows, pieces[MORE_TILES][0])
            tiles = tuple(Tiles(*each, count) for each in survey.parts.items())
        done = self._pass(variant, shape, preparing(self.model, self.paths, Splits(chunks, tiles)))
        split = list(map(_with_scales, parts_of(done, self.layers, primes, pieces)))
        tiled = [[], *(list(survey.parts.get(path, ())) for path in self.layers), []]
        return replace(template, split=split, head=survey.head, tiled=tiled)

    def _batch(self, variant: Variant, shape: Shape) -> Batch:
        with torch.device("meta"):
            inputs = building.batch_for(
                self.config, self._dtype, *shape, padded=variant.mask == PADDED
            )
            return Batch.of(images.with_images(self.config, inputs, self._dtype, variant))

    def _pass(self, variant: Variant, shape: Shape, prepare: Prepare) -> TracedPass:
        dtype = getattr(torch, PRECISIONS[variant.precision].autocast, None)
        as_gpu = GpuKernels(variant.unfused) if variant.kernels == "cuda" else None
        batch = replace(self._batch(variant, shape), as_gpu=as_gpu)
        types = self.stack.with_kept_types() if self.stack else nullcontext()
        with torch.autocast("cpu", dtype, enabled=bool(dtype)), _experts_summed_at_once(), types:
            try:
                done = traced_pass(self.model, batch, self.paths, prepare)
            except InvalidProblem as error:
                cause = str(error).partition(". ")[0]  # Its advice is for a model in hand.
                advice = " Load the model and call kt.checkpoint." * isinstance(error, ReadsData)
                raise InvalidProblem(f"{cause}.{advice}") from None
        if variant.kernels == "cpu":
            _add_float32_sums(done.recorder.operations)
        depth = len(self.stack.layers) / len(self.layers) if self.stack else 1
        if (operations := int(depth * len(done.recorder.operations))) > _MOST_OPERATIONS:
            raise InvalidProblem(
                f"At {shape.tokens:,} tokens the step runs about {operations:,} operators, as a "
                "loop over tokens or experts does, and that is too many to plan. Such a model is "
                "trained with fused kernels: load it with those, and call kt.checkpoint."
            )
        return done


def _add_float32_sums(operations: list[Operation]) -> None:
    """Some processors sum a 16-bit product in float32, in scratch memory. Allow for those."""
    for operation in operations:
        is_product = operation.op in ("mm", "addmm", "bmm", "baddbmm")
        if is_product and operation.key[1][0].dtype.itemsize == 2:
            operation.workspace += 2 * operation.made


@contextmanager
def _experts_summed_at_once() -> Iterator[None]:
    """Stop transformers from adding up experts in pieces, whose number follows no formula."""
    from transformers import integrations

    summing = getattr(getattr(integrations, "moe", None), "_weighted_sum", None)
    with patch.object(summing, "__defaults__", (2**62,)) if summing else nullcontext():
        yield


def _with_scales(part: Part) -> Part:
    """Add the scales of a part's 4-bit weights, which are those with one byte an element."""
    sizes = part.sizes["resident"]
    packed = [size for size, (_, width, _) in zip(sizes, part.residents, strict=True) if width == 1]
    if not packed:
        return part
    return replace(
        part,
        residents=[*part.residents, (OUTSIDE, 0, False)],
        sizes=part.sizes | {"resident": [*sizes, " + ".join(f"{each}*scales" for each in packed)]},
    )


def primes_for(fields: Config) -> Primes:
    """Primes that divide none of a configuration's numbers, nor the size of a random state."""
    return Primes([*_numbers_in(fields), torch.get_rng_state().numel()])


def _numbers_in(value: Any) -> Iterator[int]:
    if isinstance(value, dict):
        sizes = [each for key, each in value.items() if not _IDS.search(str(key))]
        yield from _numbers_in([*sizes, len(value.get("label2id") or ())])
        if all(type(value.get(key)) is int for key in ("image_size", "patch_size")):
            yield (value["image_size"] // value["patch_size"]) ** 2 + 1
    elif isinstance(value, list | tuple):
        yield from (number for each in value for number in _numbers_in(each))
    elif type(value) is int:
        yield value


def shape_from(primes: Primes, lengths: range) -> Shape:
    """A shape of primes, unless there is only one length. An even batch halves into two primes."""
    tokens = lengths[0]
    if len(lengths) > 1:
        try:  # Kernels pad to multiples of 32.
            tokens = primes.take("tokens", 32, lengths)
            primes.name("(tokens+1)", tokens + 1)
            primes.name("(tokens-1)", tokens - 1)
        except NoFormula:
            tokens = primes.take("tokens", 1, lengths[len(lengths) // 2 :])
    return Shape(primes.take("batch", 2, range(400, 2**30)), tokens)
