"""Make the templates of `knaplab fit`: traces whose sizes are formulas.

`with_templates` traces one configuration, and checks each template against a second trace.
`regenerate` traces a bundled family, with a prime for every width, and writes its file.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.choices import Chunks, Splits, Splittable, Tiles
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import Trace
from knaplab.peak.fit.estimate import Estimate
from knaplab.peak.fit.families import FAMILIES, FULL, SLIDING, UNTIED, WIDTHS, write_family
from knaplab.peak.fit.models import Model, Traced
from knaplab.peak.fit.question import (
    ALL_LINEAR,
    FEWEST_TOKENS,
    MOST_TOKENS,
    NO_MASK,
    NOWHERE,
    PADDED,
    PRECISIONS,
    PROJECTIONS,
    WINDOW,
    Question,
    Variant,
    unfused_on,
)
from knaplab.peak.fit.suggestions import methods
from knaplab.peak.fit.template import Template
from knaplab.pytorch import building
from knaplab.pytorch.building import Stack
from knaplab.pytorch.trace import images
from knaplab.pytorch.trace.symbolic import NoFormula, Primes
from knaplab.pytorch.trace.template_tracer import Shape, Tracer, primes_for, shape_from

Progress = Callable[[float], object]

# A template may be further above a trace than below: a batch of one has views in place of copies.
_MOST_BELOW, _MOST_ABOVE = 0.005, 0.05
_MOST_ABOVE_AT_LAST = 0.15  # For a template of one length, where the alternative is no answer.
# At a long length a true formula is exact, but for some operators that pad.
_LONG_BATCH, _LONG_TOKENS, _MOST_BELOW_IF_LONG, _MOST_ADDED_OPERATORS = 64, 1024, 0.001, 0.02
_USUAL_TARGETS = (ALL_LINEAR, "q_proj,v_proj", ",".join(PROJECTIONS[:4]))
# Kernels and 4-bit weights need multiples. The survey needs a real model's proportions.
_UNITS = {"head": 8, "hidden": 2**12, "mlp": 2**13, "vocab": 2**16, "expert_mlp": 2**10}
_WITH_ONE_HEAD = ("gemma", "gemma3_text")
_RECURRENT = re.compile("linear|mamba|hybrid")
_TOKENS = range(FEWEST_TOKENS, 2**30)


class _WrongAtThisShape(NoFormula):
    """A template is wrong for the very layers that it was made from, so more would not help."""


def described(model: Model) -> Model:
    """Return the model with the class, token limit and window that transformers gives it."""
    config = building.config_of(model.config)
    kind = building.class_of(config)
    if "audio_encoder" in config.sub_configs:
        raise InvalidProblem(
            f"{kind.__name__} is trained on sound, which knaplab cannot supply. Load the model and "
            "call kt.checkpoint with a real batch."
        )
    text = config.get_text_config()
    limits = (
        getattr(text, f"max_{name}", 0) for name in ("position_embeddings", "target_positions")
    )
    most = min([MOST_TOKENS, *(each for each in limits if each and each > 0)])  # XLNet's is -1.
    windows = (getattr(each, "sliding_window", None) for each in building.layer_configs(text))
    window = next(filter(None, windows), None)
    kinds = getattr(text, "layer_types", None) or [SLIDING]
    return replace(
        model,
        architecture=kind.__name__,
        most_tokens=0 if kind.main_input_name == "pixel_values" else most,
        window=window if SLIDING in kinds and isinstance(window, int) else 0,
        has_full_layers=FULL in kinds,
        is_grouped=any(
            getattr(each, "num_key_value_heads", None)
            not in (None, getattr(each, "num_attention_heads", 0))
            for each in building.layer_configs(text)
        ),
        other_layers=" and ".join(sorted(filter(_RECURRENT.search, set(map(str, kinds))))),
        has_images=bool(images.other_inputs(config)),
        fixed_image_tokens=images.fixed_tokens(config),
        token_side=images.token_side(config),
    )


def with_templates(model: Model, question: Question, progress: Progress) -> Model:
    """Add templates for a question, and if possible for the other settings that an answer tries.

    The question's tokens may be a default above the model's limit. If they are too few for its
    images, or those cannot be counted, the model is only `described`, for the caller to ask again.
    """
    model = model if model.member else described(model)
    question = replace(question, tokens=min(question.tokens, model.most_tokens or MOST_TOKENS))
    if question.tokens < model.fewest_tokens(question) or model.lacks_images(question):
        return model
    model.check(question)
    progress(0.3)
    model = _with_template(model, question, may_fix_tokens=True)
    lengths = [model.window - 1, model.window] * (not model.only_tokens)
    others: list[dict[str, Any]] = [
        {"tokens": n} for n in lengths if model.fewest_tokens(question) <= n <= model.most_tokens
    ]
    if question.kernels == "cuda":
        others.append({"memory": "L4" if question.is_old_card else "T4"})
    if not (estimate := Estimate(model, question)).fits:
        others[:0] = methods(estimate)[1:2]
    for done, changes in enumerate(others):
        progress(0.6 + 0.4 * done / len(others))
        with suppress(InvalidProblem, ImportError):
            other = replace(question, **changes)
            if not model.knows(other):
                model = _with_template(model, other, may_fix_tokens=model.only_tokens > 0)
    return model


def _with_template(model: Model, question: Question, *, may_fix_tokens: bool) -> Model:
    """Add one template. The quickest and most general kind is tried first."""
    variant, only = model.variant(question), range(question.tokens, question.tokens + 1)
    low = model.fewest_tokens(question)
    edge, high = model.window or MOST_TOKENS + 1, model.most_tokens + 1
    is_past = variant.mask == WINDOW or (variant.mask != NO_MASK and question.tokens >= edge)
    general = range(max(low, edge), high) if is_past else range(low, min(high, edge))
    causes: list[Exception] = []
    ranges = [general] if len(general) > 1 else []
    if may_fix_tokens or not ranges:
        ranges.append(only)
    for is_short in (True, False):
        for lengths in ranges.copy():
            is_only = lengths is only and model.most_tokens > 0
            known = model.traced if question.tokens * is_only == model.only_tokens else {}
            try:
                traced = _traced(model, question, lengths, is_short)
                found = replace(model, only_tokens=question.tokens * is_only)
                found = replace(found, traced=known | {variant: traced})
                found = _checked(found, question, is_short)
                if len(lengths) > 1:
                    _check_long(found, question, lengths, is_short)
                return found
            except Exception as error:  # The shortened model, or the shape, may be at fault.
                if isinstance(error, InvalidProblem) and not isinstance(error, NoFormula):
                    raise
                if isinstance(error, _WrongAtThisShape):
                    ranges.remove(lengths)
                causes.append(error)
    raise InvalidProblem(f"{model.title} cannot be estimated: {_why(model, question, causes[-1])}")


def _why(model: Model, question: Question, error: Exception) -> str:
    """Why no template could be made. If the step raised, find the setting that makes it run."""
    if isinstance(error, NoFormula):
        return f"{error}. Load the model and call kt.checkpoint."

    def runs(**changes: Any) -> bool:
        other = replace(question, **changes)
        with suppress(Exception):
            tracer = Tracer(model.config, variant := model.variant(other), other.lora)
            return bool(tracer.trace(variant, Shape(1, other.tokens), Splits()))
        return False

    said = building.said(error)
    if question.lora and runs(lora=0, quantize=None):
        return (
            f"its step fails once LoRA wraps these layers ({said}). Name others with "
            "--lora-targets, or in the page's LoRA targets."
        )
    if question.precision != "fp32" and runs(precision="fp32"):
        return f"its step fails in 16 bits ({said}). Ask for fp32."
    return (
        f"its own code fails on a batch of token ids and labels ({said}). If it needs other inputs "
        "or settings, load it and call kt.checkpoint with a real batch."
    )


def _traced(model: Model, question: Question, lengths: range, is_short: bool) -> Traced:
    variant = model.variant(question)
    fields = building.config_of(model.config).to_dict()
    primes = primes_for(fields | {"images": [variant.images, variant.image_side]})
    shape, rank = shape_from(primes, lengths), primes.take("rank", 1, range(100, 999))
    keep = (lambda stack: stack.samples) if is_short else None
    tracer = Tracer(model.config, variant, rank * bool(question.lora), keep)
    try:
        survey = tracer.survey(variant, shape)
    except InvalidProblem:
        raise
    except Exception as error:
        survey = Splittable("", 0, f"its survey raises {error!r:.200}", {}, 0)
    template = tracer.template(variant, shape, primes, survey)
    return template, tracer.stack.layers if tracer.stack else ()


def _checked(model: Model, question: Question, is_short: bool) -> Model:
    """Check a template against a trace at the question's shape and rank, with one more layer."""
    variant, step = model.variant(question), model.step(question)
    shape = Shape(question.batch, question.tokens)
    most_above = _MOST_ABOVE_AT_LAST if model.only_tokens else _MOST_ABOVE

    def excess(keep: Callable[[Stack], list[int]], *, is_split: bool = False) -> float:
        tracer = Tracer(model.config, variant, question.lora, keep if is_short else None)
        short = step
        if tracer.stack:
            short = step._replace(layers=tuple(step.layers[n] for n in keep(tracer.stack)))
        splits = some_splits(short.survey()) if is_split else Splits()
        found = errors(short.trace(splits), tracer.trace(variant, shape, splits))
        if not -_MOST_BELOW <= min(found) <= max(found) <= most_above:
            raise NoFormula(
                f"its sizes follow no formula, and at a batch of {shape.batch} the estimate would "
                f"be {max(map(abs, found)):.0%} off"
            )
        return max(found)

    def one_more(stack: Stack) -> list[int]:
        return sorted({*stack.samples, len(stack.layers) - 1})

    try:
        above = excess(one_more)
    except NoFormula as error:
        if is_short:
            try:
                excess(lambda stack: stack.samples)
            except NoFormula:
                raise _WrongAtThisShape(error) from None
        raise
    if above > _MOST_ABOVE:
        step.template.notes.append(
            f"At a batch of {shape.batch}, a trace took up to {above:.0%} less."
        )
    with suppress(Exception):
        excess(one_more, is_split=True)
        return model
    template = step.template
    unsplit = replace(template, head="", tiled=[[] for _ in template.tiled], split=template.whole)
    return replace(model, traced=model.traced | {variant: (unsplit, step.layers)})


def _check_long(model: Model, question: Question, lengths: range, is_short: bool) -> None:
    """Check that a template holds for long sequences, where the weights hide no error.

    A scan over pieces of the sequence, as in linear attention, holds only for the traced length.
    """
    nearly_longest = lengths[len(lengths) * 15 // 16]  # RoBERTa cannot reach its stated limit.
    tokens = min(nearly_longest, max(_LONG_TOKENS, 2 * lengths[0]))
    long = replace(question, batch=_LONG_BATCH, tokens=tokens)
    variant, step = model.variant(question), model.step(long)
    keep = (lambda stack: stack.samples) if is_short else None
    tracer = Tracer(model.config, variant, question.lora, keep)
    if tracer.stack:
        step = step._replace(layers=tuple(step.layers[n] for n in tracer.stack.samples))
    ours = step.trace(Splits())
    with suppress(InvalidProblem):  # It may have too many operators.
        real = tracer.trace(variant, Shape(long.batch, tokens), Splits())
        added = len(real.structure.ops) / len(ours.structure.ops) - 1
        if added <= _MOST_ADDED_OPERATORS and min(errors(ours, real)) >= -_MOST_BELOW_IF_LONG:
            return
    raise _WrongAtThisShape("its sizes follow no formula in the sequence's length")


def some_splits(survey: Splittable, pieces: int = 3) -> Splits:
    chunks = Chunks(survey.head, -(-survey.rows // pieces), pieces)
    tiles = tuple(Tiles(*each, pieces) for each in survey.parts.items())
    return Splits(chunks if survey.head and survey.rows > pieces else None, tiles)


def errors(estimated: Trace, traced: Trace) -> list[float]:
    """The relative errors of the weights, and of the peaks with no checkpoints and with all."""

    def figures(trace: Trace) -> tuple[int, ...]:
        planner = Planner(trace, Loop())
        return (
            trace.weight_bytes,
            planner.peak_without_checkpoints,
            planner.peak_with_every_block,
        )

    return [
        ours / theirs - 1 for ours, theirs in zip(figures(estimated), figures(traced), strict=True)
    ]


def regenerate(kind: str, progress: Progress) -> None:
    templates, tunings = dict[Variant, Template](), list(_tunings(kind))
    for done, tuning in enumerate(tunings):
        progress(done / len(tunings))
        for has_one_head in (False, True) if kind in _WITH_ONE_HEAD else (False,):
            templates |= _templates(kind, tuning._replace(has_one_head=has_one_head))
    default = building.config_of({"model_type": kind})
    # A default of None stands for a value that follows from others.
    derived = {each.name: None for each in dataclasses.fields(default) if each.default is None}
    write_family(kind, {"head_dim": None} | default.to_dict() | derived, templates)


def _tunings(kind: str) -> Iterator[Variant]:
    """Every bundled combination of what is trained, and in which precision."""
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
    """A template for each attention mask, and for each card's attention kernel."""
    family = FAMILIES[kind]
    fields: dict[str, Any] = {"model_type": kind, "num_hidden_layers": 2, **family.traced}
    if family.sliding > 1:
        fields |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    defaults = building.config_of(fields).to_dict()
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
        dtype = PRECISIONS[tuning.precision].computed
        kernels = {unfused_on(old, dtype, mask, is_grouped=many) for old, many in cases}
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
    """Serve a tied head too. When frozen it runs the same operators, and only takes no memory."""
    for head in (template.whole[-1], template.split[-1]):
        sizes = head.sizes["resident"]
        last = max(n for n, (_, width, _) in enumerate(head.residents) if width)
        sizes[last] = f"{sizes[last]}*{UNTIED}"
