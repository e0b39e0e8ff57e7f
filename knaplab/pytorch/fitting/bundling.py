"""Trace a family's templates, with a prime for every width, and write its file."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from knaplab.peak.fit.families import FAMILIES, FULL, SLIDING, UNTIED, WIDTHS, write_family
from knaplab.peak.fit.finding import Progress
from knaplab.peak.fit.question import ALL_LINEAR, FEWEST_TOKENS, PRECISIONS, PROJECTIONS
from knaplab.peak.fit.template import Template
from knaplab.peak.fit.variant import NO_MASK, NOWHERE, PADDED, WINDOW, Variant, unfused_on
from knaplab.pytorch.fitting.primes import Primes
from knaplab.pytorch.fitting.tracer import Tracer, primes_for, shape_from
from knaplab.pytorch.huggingface import configs

_USUAL_TARGETS = (ALL_LINEAR, "q_proj,v_proj", ",".join(PROJECTIONS[:4]))
# Kernels and 4-bit weights need multiples. The survey needs a real model's proportions.
_UNITS = {"head": 8, "hidden": 2**12, "mlp": 2**13, "vocab": 2**16, "expert_mlp": 2**10}
_WITH_ONE_HEAD = ("gemma", "gemma3_text")
_TOKENS = range(FEWEST_TOKENS, 2**30)


def regenerate(kind: str, progress: Progress) -> None:
    templates, tunings = dict[Variant, Template](), list(_tunings(kind))
    for done, tuning in enumerate(tunings):
        progress(done / len(tunings))
        for has_one_head in (False, True) if kind in _WITH_ONE_HEAD else (False,):
            templates |= _templates(kind, tuning._replace(has_one_head=has_one_head))
    default = configs.config_of({"model_type": kind})
    # A default of None stands for a value that follows from others.
    derived = {each.name: None for each in dataclasses.fields(default) if each.default is None}
    write_family(kind, {"head_dim": None} | default.to_dict() | derived, templates)


def _tunings(kind: str) -> Iterator[Variant]:
    """What is trained, and in which precision."""
    has_widths = FAMILIES[kind].has_widths
    for precision in PRECISIONS:
        for is_tied in (False, True) if has_widths else (False,):
            yield Variant("cuda", precision, is_tied=is_tied)
        is_narrow = PRECISIONS[precision].frozen != "float32"
        targets = _USUAL_TARGETS if has_widths and is_narrow else (ALL_LINEAR,)
        quantized = (False, True) if has_widths and precision != "fp32" else (False,)
        for lora in itertools.product(targets, (False, True), quantized):
            if not (kind.endswith("moe") and lora[:2] == (ALL_LINEAR, True)):  # peft refuses that.
                yield Variant("cuda", precision, *lora)


def _templates(kind: str, tuning: Variant) -> dict[Variant, Template]:
    """With each mask, and the attention of each card."""
    family = FAMILIES[kind]
    fields: dict[str, Any] = {"model_type": kind, "num_hidden_layers": 2, **family.traced}
    if family.sliding > 1:
        fields |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    defaults = configs.config_of(fields).to_dict()
    primes = primes_for({} if family.has_widths else defaults)
    shape, rank = shape_from(primes, _TOKENS), primes.take("rank") if tuning.targets else 0
    widths = _widths(primes, defaults, tuning) if family.has_widths else {}
    tracer = Tracer(fields, tuning, rank, lambda stack: [*range(len(stack.layers))], widths)
    survey, templates = tracer.survey(tuning, shape), {}
    masks = [NO_MASK] * (not tuning.has_one_head) + [PADDED] * (kind != "vit")
    for mask in masks + [WINDOW] * (family.sliding > 0):
        if family.sliding:
            tracer.config.sliding_window = FEWEST_TOKENS if mask == WINDOW else 2 * shape.tokens
        cases = itertools.product((False, True), (False, family.has_widths))
        kernels = {unfused_on(old, tuning.precision, mask, is_grouped=many) for old, many in cases}
        for unfused in sorted(kernels) if family.is_fused else [NOWHERE]:
            variant = tuning._replace(mask=mask, unfused=unfused)
            templates[variant] = tracer.template(variant, shape, primes, survey)
            if family.has_widths and tuning.targets:
                _allow_tying(templates[variant])
    return templates


def _widths(primes: Primes, defaults: dict[str, Any], tuning: Variant) -> dict[str, int]:
    order = sorted(WIDTHS, key=lambda key: WIDTHS[key] not in ("head", "chosen"))
    widths = {
        key: primes.take(WIDTHS[key], _UNITS.get(WIDTHS[key], 1))
        for key in order
        if key in defaults or key == "head_dim"
    }
    if tuning.has_one_head:
        widths["num_key_value_heads"] = 1
    heads = widths["num_key_value_heads"] * primes.take("groups")
    return widths | {"num_attention_heads": heads, "tie_word_embeddings": tuning.is_tied}


def _allow_tying(template: Template) -> None:
    """A frozen head runs the same operators if it is tied, and only takes no memory of its own."""
    for head in (template.whole[-1], template.split[-1]):
        sizes = head.sizes["resident"]
        last = max(n for n, (_, width, _) in enumerate(head.residents) if width)
        sizes[last] = f"{sizes[last]}*{UNTIED}"
