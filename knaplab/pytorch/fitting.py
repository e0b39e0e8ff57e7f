"""Trace a configuration at a few shapes, and fit its formulas. This module is also the worker."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.record import Record
from knaplab.peak.fit.formulas import Formula, NoFormula, Powers, Shape, fitted
from knaplab.peak.fit.models import FOLDER, Model, configured
from knaplab.peak.fit.question import FEWEST_TOKENS, PRECISIONS, Question, Variant
from knaplab.pytorch.checkpoints.blocks import block_paths
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.tracing import trace
from knaplab.pytorch.huggingface import configs
from knaplab.solvers.support.child import Send, serve

Progress = Callable[[float], object]

_TERMS = ((0, 0, 0), (0, 1, 0), (0, 2, 0), (1, 0, 0), (1, 1, 0), (1, 2, 0), (0, 0, 1), (1, 1, 1))
# The last of each is the one that checks a formula. They are primes that no width holds.
_BATCHES, _RANKS = (2, 3, 13), (8, 16, 23)
_LONGEST = 2**20


class Tracer:
    """One configuration, at any shape."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.config = configs.config_of(fields)
        self.text = self.config.get_text_config()
        self._built = cache(self._build)

    def described(self, model: Model) -> Model:
        kind, text = configs.class_of(self.config), self.text
        most = getattr(text, "max_position_embeddings", 0) or getattr(
            text, "max_target_positions", 0
        )
        most = 0 if kind.main_input_name == "pixel_values" else min(most or _LONGEST, _LONGEST)
        window = getattr(text, "sliding_window", None)
        is_sliding = "sliding_attention" in (
            getattr(text, "layer_types", None) or ["sliding_attention"]
        )
        breaks = (
            (window,)
            if is_sliding and isinstance(window, int) and FEWEST_TOKENS < window <= most
            else ()
        )
        return replace(model, architecture=kind.__name__, most_tokens=most, breaks=breaks)

    def record(self, variant: Variant, shape: Shape, *, shallow: bool = False) -> Record:
        model = self._built(variant.precision, shape.rank, shallow)
        with torch.device("meta"):
            batch = configs.batch_for(self.config, variant.precision, shape.batch, shape.tokens)
        with torch.autocast("cpu", torch.bfloat16, enabled=variant.precision == "mixed"):
            return trace(
                model, Batch.of(batch), block_paths(model, None), as_gpu=variant.kernels == "cuda"
            )

    def _build(self, precision: str, rank: int, shallow: bool) -> torch.nn.Module:
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        if shallow and getattr(text, "num_hidden_layers", 0) > 3 and not config.is_encoder_decoder:
            kinds = list(dict.fromkeys(getattr(text, "layer_types", None) or ()))
            text.num_hidden_layers = 2 + len(kinds)
            if kinds:
                text.layer_types = [kinds[0], *kinds, text.layer_types[-1]]
        with torch.device("meta"):
            return configs.build(config, precision, rank)

    def formula(self, variant: Variant, is_one: bool, lengths: range) -> Formula:
        """For a batch of one or of more, and for tokens within ``lengths``."""
        tokens = _lengths_to_trace(lengths)
        varies = (not is_one, len(tokens) > 1, variant.has_lora)
        terms: list[Powers] = list(
            dict.fromkeys((b * varies[0], t * varies[1], r * varies[2]) for b, t, r in _TERMS)
        )
        batches, ranks = (1,) if is_one else _BATCHES, _RANKS if variant.has_lora else (0,)
        shapes = [Shape(batches[b], tokens[t], ranks[r]) for b, t, r in (*terms, (-1, -1, -1))]
        deep = self.record(variant, shapes[-1])
        try:
            return fitted(
                terms, shapes, [self.record(variant, s, shallow=True) for s in shapes], deep
            )
        except Exception:  # Whatever is wrong with a shortened model, the whole one is the truth.
            return fitted(
                terms, shapes, [*(self.record(variant, s) for s in shapes[:-1]), deep], deep
            )


def _lengths_to_trace(lengths: range) -> list[int]:
    """Three to fit and one to check. Kernels pad to multiples of 32, so those are preferred."""
    rounded = range(-(-lengths.start // 32) * 32, lengths.stop, 32)
    options = rounded if len(rounded) > 4 else lengths
    if len(options) <= 4:
        return [lengths[-1]]
    return [*options[1:4], options[min(len(options) - 1, 40)]]


def with_formulas(model: Model, variants: list[Variant], progress: Progress) -> Model:
    tracer = Tracer(model.config)
    model = replace(tracer.described(model), only_tokens=model.only_tokens)
    edges = [FEWEST_TOKENS, *model.breaks, max(model.most_tokens, FEWEST_TOKENS) + 1]
    if model.only_tokens:
        edges = [model.only_tokens, model.only_tokens + 1]
    jobs = list(itertools.product(variants, (True, False), itertools.pairwise(edges)))
    formulas = {}
    for done, (variant, is_one, (low, high)) in enumerate(jobs):
        progress((done + 0.5) / len(jobs))
        formulas[model.key(variant, 1 if is_one else 2, low)] = tracer.formula(
            variant, is_one, range(low, high)
        )
    return replace(model, formulas=formulas)


def regenerate(name: str, progress: Progress) -> None:
    """Write a bundled model's file again."""
    entry = MODELS[name]
    model = Model(entry.title, entry.hub_name, "", entry.config, 0)
    variants = [Variant(each, lora, "cuda") for each in PRECISIONS for lora in (False, True)]
    FOLDER.mkdir(exist_ok=True)
    with_formulas(model, variants, progress).write(FOLDER / f"{name}.zip")


def _handle(job: tuple[Model, Question], send: Send) -> Model | InvalidProblem:
    import huggingface_hub.constants
    import transformers

    model, question = job
    transformers.logging.set_verbosity_error()
    try:
        if not model.config:
            model = configured(model.name, configs.fetch(model.name))
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some configurations name other models.
        attempt = partial(with_formulas, variants=[question.variant], progress=send)
        try:
            return attempt(replace(model, only_tokens=0))
        except NoFormula:
            return attempt(replace(model, only_tokens=question.tokens))
    except NoFormula as error:
        return InvalidProblem(
            f"{model.title} cannot be estimated, because {error}. Use kt.checkpoint."
        )
    except InvalidProblem as error:
        return InvalidProblem(str(error))


if __name__ == "__main__":
    serve(_handle)
