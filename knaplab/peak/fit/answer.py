"""The answer to "Will it fit?": the verdict in words, what it assumes, and its plan."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints.device import (
    CUDA_CONTEXT,
    EXPANDABLE,
    NCCL_BUFFERS,
    ONLY_TENSORS,
    PAGED,
    RESERVE_SHARE,
)
from knaplab.peak.checkpoints.plan import CheckpointPlan, with_choices
from knaplab.peak.fit.configuration import DEQUANTIZED, dequantized_from
from knaplab.peak.fit.estimate import Estimate
from knaplab.peak.fit.families import FAMILIES
from knaplab.peak.fit.question import (
    ALL_LINEAR,
    EVERYWHERE,
    IF_GROUPED,
    NO_MASK,
    NOWHERE,
    PADDED,
    PRECISIONS,
    WINDOW,
)
from knaplab.peak.fit.suggestions import Suggestion, suggestions_for, untraced_method
from knaplab.peak.fit.template import ROUTING
from knaplab.problem import Summarised
from knaplab.units import format_seconds, format_share, format_size, parse_size

_USUAL_EXCESS = 0.16  # In published runs, the median of what nvidia-smi showed above the tensors.
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_MASKS = {
    NO_MASK: "Sequences are not padded, so attention has no mask.",
    WINDOW: "Sequences reach the sliding window, so attention has a mask. flash-attn needs none.",
    PADDED: "Sequences are padded, so attention has a mask. flash-attn needs none.",
}
_KERNELS = {
    NOWHERE: "It uses a GPU's fused kernels, which keep no scores.",
    IF_GROUPED: "Without flash attention no fused kernel takes grouped heads, so it keeps its "
    "scores wherever it has no mask.",
    EVERYWHERE: "This card has no fused kernel for bfloat16, so it keeps its scores. It is also "
    "slow in bfloat16: fp16 suits it better.",
}


class Answer(Estimate, Summarised):
    """An estimate for one model and one question, with its verdict, suggestions and plan."""

    def plan(self) -> CheckpointPlan:
        """The plan, for `knaplab.pytorch.apply`."""
        if not self.fits:
            raise OutOfMemory(self.sentence())
        plan, whole = (
            self.split_planner.plan(self.bare, self.question.chunks),
            self.split_planner.whole,
        )
        # A template has no modules' inputs, so a CPU's first step is traced for them.
        step = self.model.step(self.question).signature(whole.loop)._replace(inputs={})
        return replace(plan, device=self.device, signature=with_choices(step, plan))

    @cached_property
    def routes(self) -> list[Suggestion]:
        """If it does not fit, up to three changes with which it does. The same card comes first."""
        return [] if self.fits else suggestions_for(self)

    @property
    def nearest_change(self) -> str:
        return self.routes[0].words if self.routes else "none"

    def sentence(self, *, with_change: bool = True) -> str:
        """The verdict. The nearest change takes longer to find than the rest."""
        return _sentence(self, with_change=with_change)

    def assumptions(self) -> list[str]:
        return _assumptions(self)

    def snippet(self) -> str:
        """The call that plans the same set-up on the user's own model."""
        return _snippet(self)

    def _summary(self) -> dict[str, str]:
        return {"model": self.model.title, "verdict": self.sentence()}


def shape_of(answer: Answer) -> str:
    question, model = answer.question, answer.model
    if not model.most_tokens:
        return f"{question.batch:,} image{'s' * (question.batch != 1)}"
    count = model.images(question)
    size = f" of {question.image_size} x {question.image_size} pixels" * bool(model.token_side)
    images = f", each with {count} image{'s' * (count != 1)}{size}" if count else " of text alone"
    return f"{question.batch:,} x {question.tokens:,} tokens{images * model.has_images}"


def device_of(answer: Answer) -> str:
    size, card = format_size(answer.question.memory), answer.question.card
    return f"the {card}'s {size}" if card else size


def _sentence(answer: Answer, *, with_change: bool) -> str:
    title, memory = answer.model.title[:80], device_of(answer)
    title += ", on text alone," * (
        answer.model.has_images and not answer.model.images(answer.question)
    )
    title += ", dequantized," * bool(dequantized_from(answer.model.config))
    tensors, reserve = format_size(answer.bytes), format_size(answer.reserve)
    needs = f"an estimated {tensors} of tensors and a reserve of {reserve}"
    if not answer.fits:
        largest = sorted(answer.parts.items(), key=lambda part: -part[1])[:4]
        mostly = ", ".join(
            f"{name} {format_size(size)}" for name, size in largest if size > answer.bytes / 20
        )
        if answer.is_unfused:
            mostly += "; no fused kernel applies here, so attention keeps all its scores"
        change = f"; the nearest change that fits is {answer.nearest_change}" if with_change else ""
        excess = f", which is {format_size(answer.shortfall)} too much" * bool(answer.shortfall)
        untraced = (
            f" {untried} needs a new trace, and may fit."
            if (untried := untraced_method(answer))
            else ""
        )
        verdict = f"It does not fit in {memory}: {title} needs at least {needs} ({mostly})"
        return f"{verdict}{excess}{change}.{untraced}"
    is_close = answer.bytes * (1 + _USUAL_EXCESS) > answer.question.memory
    advice = (
        f" Run it with {EXPANDABLE}." * is_close
        if answer.question.kernels == "cuda"
        else f" {ONLY_TENSORS}"
    )
    if answer.fits_freely:
        return f"It fits as it is: {title} needs {needs}, in {memory}.{advice}"
    work = f"{format_share(answer.recompute)} of the forward FLOPs"
    work = work if answer.recompute >= 1e-5 else "only cheap operations"
    pieces = f", and {kinds}" if (kinds := answer.splits.kinds()) else ""
    advice += " A part in tiles runs up to three times, so the share can pass 100%." * (
        answer.recompute > 1
    )
    return (
        f"It fits with {work} recomputed{pieces}: {title} needs {needs}, in {memory}, "
        f"for about {format_seconds(answer.seconds)} more a step.{advice}"
    )


def _assumptions(answer: Answer) -> list[str]:
    question, model, trace = answer.question, answer.model, answer.split_planner.whole.trace
    lines = [
        f"{model.architecture} from transformers in eager mode, with its own loss, and its outputs "
        "kept until the step ends.",
        *_weights(answer),
        *_attention(answer),
    ]
    family = FAMILIES.get(model.config["model_type"])
    if family and family.has_widths and (missing := [n for n in _SIZES if n not in model.config]):
        lines.append(
            f"The configuration lacks {', '.join(missing)}: transformers' default is used."
        )
    if model.has_images:
        tokens = model.images(question) * model.image_tokens(question)
        offer = " To count images, give --images, or Images on the tab." * bool(model.token_side)
        each = f"{tokens:,} of each sequence's tokens are images."
        lines.append(each if tokens else f"Batches hold only text.{offer}")
    if autocast := PRECISIONS[question.precision].autocast:
        lines.append(f"The forward pass runs under {autocast} autocast.")
    if question.kernels == "cpu" and question.precision != "fp32":
        lines.append(
            "In 16 bits, kernels' scratch memory depends on the processor, so a step can take some "
            "megabytes more. kt.checkpoint measures it on the real model."
        )
    if question.accumulate:
        lines.append("Gradients accumulate over batches, so they are in memory throughout.")
    if question.devices > 1:
        lines.append(
            f"FSDP2 shards each block over {question.devices} devices, and gathers weights in "
            "their own precision. The batch and every figure are for one device."
        )
    lines.append(f"Time is estimated for {trace.prices.device}.")
    return [*lines, *trace.notes, _reserve(answer)]


def _weights(answer: Answer) -> Iterator[str]:
    question, optimizer, trace = answer.question, answer.optimizer, answer.split_planner.whole.trace
    trained = trace.parameters(trainable=True)
    width = trace.gradient_bytes // max(trained, 1)
    state = optimizer.state_bytes(trace) / max(trained, 1)
    yield (
        f"{trained:,} trained weights take {width} bytes each, {width} more for a gradient, "
        f"and {state:.2g} for the state of {optimizer.label}."
    )
    if stored := dequantized_from(answer.model.config):
        yield f"The weights are stored in {stored}, and are dequantized for training."
    yield from [PAGED] * optimizer.is_paged
    if question.lora:
        targets = question.lora_targets.replace(ALL_LINEAR, "every linear layer").replace(",", ", ")
        dropout = f", with a dropout of {question.lora_dropout:g}" * (question.lora_dropout > 0)
        yield f"LoRA of rank {question.lora} is peft's, on {targets}{dropout}."
    packed = int(trace.sizes.resident[trace.structure.resident_width == 1].sum())
    if quantization := answer.model.quantization(question):
        yield (
            f"{2 * packed:,} frozen weights take 4 bits each, in bitsandbytes's format "
            f"{'with' if quantization.is_double else 'without'} double quantization."
            + " It quantizes only linear layers, and so no experts."
            * (ROUTING in trace.notes)
        )
    if frozen := trace.parameters() - trained - packed:
        each = (trace.weight_bytes - trace.gradient_bytes - packed) // frozen
        yield f"{frozen:,} frozen weights take {each} bytes each."


def _attention(answer: Answer) -> Iterator[str]:
    variant = answer.model.variant(answer.question)
    if variant.kernels == "cpu":
        kernel = "Operators are the CPU's, whose attention keeps its scores under dropout."
    elif answer.model.step(answer.question).template.attention == "eager":
        kernel = "This model runs transformers' eager attention, which keeps its scores."
    else:
        kernel = _KERNELS[variant.unfused]
    mask = _MASKS[variant.mask]
    if answer.question.padded and variant.mask != PADDED:
        mask = "The estimate is for a batch that happens to need no padding, which takes more."
    if kinds := answer.model.other_layers:
        yield (
            f"Its {kinds} layers run transformers' plain PyTorch code, as they do without "
            "flash-linear-attention, mamba-ssm or causal-conv1d. Those kernels usually take less."
        )
    if only := answer.model.only_tokens:
        yield (
            f"Its memory follows no formula in the length, so this answer is for {only:,} tokens "
            "alone. Each other length needs a trace, and the longest that fits is not searched for."
        )
    yield f"{mask} {kernel}" if answer.model.most_tokens else kernel
    if variant.kernels == "cuda" and not answer.question.card:
        yield "The card has flash attention, as any since Ampere does. For a T4, give its name."


def _reserve(answer: Answer) -> str:
    is_gpu = answer.question.kernels == "cuda"
    libraries = f", and {format_size(CUDA_CONTEXT)} for CUDA itself" * is_gpu
    libraries += f" and {format_size(NCCL_BUFFERS)} for NCCL" * (
        is_gpu and answer.question.devices > 1
    )
    allocator = (
        f" Set {EXPANDABLE}: without it, published runs took a median {_USUAL_EXCESS:.0%} more "
        "than their tensors."
    )
    margin = answer.reserve - answer.bare.reserve
    includes = f" It includes a margin of {format_size(margin)} for what the estimate may miss."
    return (
        f"The reserve is {RESERVE_SHARE:.0%} of the device, for fragmentation{libraries}."
        f"{includes * (margin > 0)}{allocator * is_gpu}"
    )


def _snippet(answer: Answer) -> str:
    question, model = answer.question, answer.model
    precision = PRECISIONS[question.precision]
    about = [f"{model.architecture} with {precision.weights(question.lora > 0)} weights"]
    if stored := dequantized_from(model.config):
        about.append(f"quantization_config={DEQUANTIZED[stored]}(dequantize=True)")
    if quantization := model.quantization(question):
        dtype = (
            "float32"
            if quantization.computes_in_float32
            else precision.autocast or precision.frozen
        )
        skipped = ", llm_int8_skip_modules=<the configuration's>" * bool(quantization.skipped)
        about.append(
            f"BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.{dtype}, "
            f"bnb_4bit_use_double_quant={quantization.is_double}{skipped})"
        )
    if question.lora:
        names = question.lora_targets
        targets = json.dumps(names if names == ALL_LINEAR else names.split(","))
        dropout = f", lora_dropout={question.lora_dropout:g}" * (question.lora_dropout > 0)
        about.append(f"peft.LoraConfig(r={question.lora}, target_modules={targets}{dropout})")
    about += [f"fully_shard over {question.devices} devices"] * (question.devices > 1)
    memory = format_size(question.memory)
    memory = memory if parse_size(memory, "memory") == question.memory else f"{question.memory} B"
    options = (
        f"memory={json.dumps(question.card or memory)}, optimizer={json.dumps(question.optimizer)}"
    )
    options += ", accumulate=False" * (not question.accumulate)
    options += f", chunks={question.chunks}" * (question.chunks is not None)
    call = f"plan = kt.checkpoint(model, batch, {options})"
    imports = "import knaplab.pytorch as kt"
    if precision.autocast:
        imports = f"import torch\n{imports}"
        call = f'with torch.autocast("{question.kernels}", torch.{precision.autocast}):\n    {call}'
    mask = " and an attention mask" * question.padded * bool(model.most_tokens)
    described = "\n#   ".join(about)
    return (
        f"{imports}\n\n# model: {described}\n# batch: {shape_of(answer)}, with labels{mask}\n{call}"
    )
