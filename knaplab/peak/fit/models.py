"""A model: its configuration, and the templates that answer questions about it."""

from dataclasses import dataclass, field, replace
from functools import cache

from knaplab.errors import InvalidProblem
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.choices import Splits
from knaplab.peak.checkpoints.prices import prices_on
from knaplab.peak.checkpoints.trace import Trace
from knaplab.peak.fit.configuration import Config, Quantization, parsed, quantization_of
from knaplab.peak.fit.families import FAMILIES, UNTIED, WITHOUT_A_WINDOW, Member, member_of
from knaplab.peak.fit.question import (
    ALL_LINEAR,
    FEWEST_TOKENS,
    IF_GROUPED,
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
from knaplab.peak.fit.template import SizedTemplate, Template, shape_values

Traced = tuple[Template, tuple[int, ...]]  # With the layers of a `SizedTemplate`.


@dataclass(frozen=True, eq=False)
class Model:
    """A Hugging Face configuration, and what is known of its training step.

    Attributes
    ----------
    name, architecture
        Its name on the Hub or its file's, and its class in transformers once that is known.
    most_tokens
        The longest sequence that it takes, or 0 for a model of images.
    window, has_full_layers
        The length from which its sliding attention needs a mask, or 0, and whether other layers
        attend to everything.
    is_grouped
        Whether it has fewer heads of keys than of queries.
    has_images
        Whether it takes more than text beside its tokens.
    fixed_image_tokens, token_side
        The tokens that every image becomes, or else the side of each token's square in pixels.
    only_tokens
        For a model whose sizes follow no formula in the tokens, the one length that was traced.
    other_layers
        Its kinds of layer that are not attention, such as "linear_attention".
    member, traced
        Its place in a bundled family, and the templates that a worker made for it.
    """

    title: str
    name: str
    architecture: str = ""
    config: Config = field(default_factory=dict)
    most_tokens: int = 0
    window: int = 0
    has_full_layers: bool = False
    is_grouped: bool = False
    has_images: bool = False
    fixed_image_tokens: int = 0
    token_side: int = 0
    only_tokens: int = 0
    other_layers: str = ""
    member: Member | None = field(default=None, repr=False)
    traced: dict[Variant, Traced] = field(default_factory=dict, repr=False)

    def quantization(self, question: Question) -> Quantization | None:
        own = quantization_of(self.title, self.config)
        return own or (Quantization() if question.quantize else None)

    def _unfused(self, question: Question, mask: str) -> str:
        is_fused = not self.member or FAMILIES[self.member.family].is_fused
        if question.kernels != "cuda" or not is_fused:
            return NOWHERE
        is_old, dtype = question.is_old_card, PRECISIONS[question.precision].computed
        return unfused_on(is_old, dtype, mask, is_grouped=self.is_grouped)

    def _targets(self, question: Question) -> str:
        """In a bundled family without experts, the seven projections are every linear layer."""
        has_seven = (
            self.member and "mlp" in self.member.widths and "experts" not in self.member.widths
        )
        is_all = has_seven and question.lora_targets == ",".join(PROJECTIONS)
        return ALL_LINEAR if is_all else question.lora_targets

    def variant(self, question: Question) -> Variant:
        mask = WINDOW if 0 < self.window <= question.tokens else NO_MASK
        widths, unfused = self.member.widths if self.member else {}, self._unfused(question, mask)
        # Any batch may happen to need no padding. If it then keeps its scores, it is the larger.
        keeps_scores = unfused == IF_GROUPED and (mask == NO_MASK or self.has_full_layers)
        if question.padded and self.most_tokens and not keeps_scores:
            mask, unfused = PADDED, self._unfused(question, PADDED)
        return Variant(
            question.kernels,
            question.precision,
            self._targets(question) if question.lora else "",
            has_dropout=question.lora > 0 and question.lora_dropout > 0,
            is_quantized=self.quantization(question) is not None,
            mask=mask,
            unfused=unfused,
            images=self.images(question),
            is_tied=not (question.lora or widths.get(UNTIED, True)),
            has_one_head=mask != NO_MASK and self.is_grouped and widths.get("kv_heads") == 1,
            image_side=self._image_side(question) if self.images(question) else 0,
        )

    @property
    def usual_images(self) -> int:
        """The images in each sequence if a question does not say."""
        return int(self.fixed_image_tokens > 0)

    def images(self, question: Question) -> int:
        """The images in each sequence."""
        return (self.usual_images if question.images is None else question.images) * self.has_images

    def _image_side(self, question: Question) -> int:
        return max(1, round(question.image_size / self.token_side)) if self.token_side else 0

    def image_tokens(self, question: Question) -> int:
        """The tokens of one image, or 0 if they cannot be counted."""
        return self.fixed_image_tokens or self._image_side(question) ** 2

    def fewest_tokens(self, question: Question) -> int:
        return max(FEWEST_TOKENS, self.images(question) * self.image_tokens(question) + 1)

    def lacks_images(self, question: Question) -> bool:
        """Whether a question is about images or sound that cannot be counted."""
        return bool(self.images(question)) and not self.image_tokens(question)

    def check(self, question: Question) -> None:
        """Refuse a question that no trace could answer."""
        if 0 < self.most_tokens < question.tokens:
            raise InvalidProblem(
                f"{self.title} takes at most {self.most_tokens:,} tokens, not {question.tokens:,}."
            )
        if self.lacks_images(question):
            raise InvalidProblem(
                f"{self.architecture} also takes images or sound, which knaplab cannot supply, so "
                "an estimate would be too low. Load the model and call kt.checkpoint with a real "
                "batch, or ask with 0 images if you train it on text alone."
            )
        if (fewest := self.fewest_tokens(question)) > question.tokens:
            raise InvalidProblem(
                f"Each image of {self.title} takes {self.image_tokens(question):,} of a sequence's "
                f"tokens: give at least {fewest:,} tokens, or fewer images."
            )
        if self.quantization(question) and not question.lora:
            raise InvalidProblem(
                f"The 4-bit weights of {self.title} cannot be trained: train LoRA instead, such as "
                "with --lora 16, or under Train on the tab."
            )

    def knows(self, question: Question) -> bool:
        """Whether it can answer without a new trace."""
        return self._template(question) is not None

    def step(self, question: Question) -> SizedTemplate:
        self.check(question)
        if (found := self._template(question)) is None:
            raise InvalidProblem(
                f"{self.title} has not been traced for these settings yet: see traced_model."
            )
        values = shape_values(question.batch, question.tokens, question.lora)
        values |= {"scales": (self.quantization(question) or Quantization()).scale_bytes}
        values |= self.member.widths if self.member else {}
        prices = prices_on(question.kernels, question.card, PRECISIONS[question.precision].computed)
        return SizedTemplate(*found, values, self.title, prices)

    def trace(self, question: Question) -> Trace:
        """The step without chunks or tiles."""
        return self.step(question).trace(Splits())

    def _template(self, question: Question) -> Traced | None:
        variant = self.variant(question)
        if self.member and (template := self.member.template(variant)):
            return template, self.member.layers
        return self.traced.get(variant) if self.only_tokens in (0, question.tokens) else None


def model_names() -> tuple[str, ...]:
    """Return the names that `bundled_model` takes."""
    return tuple(sorted(name for name, entry in MODELS.items() if entry.hub_name))


@cache
def bundled_model(name: str) -> Model:
    """Return one of `model_names`. It answers for a GPU without torch."""
    if name not in model_names():
        raise InvalidProblem(
            f"No model {name!r:.60} is bundled: choose from {', '.join(model_names())}."
        )
    entry = MODELS[name]
    return in_its_family(Model(entry.title, entry.hub_name, config=entry.config))


def configured(name: str, data: bytes) -> Model:
    """A model from the bytes of its ``config.json``."""
    return in_its_family(Model(name, name, config=parsed(name, data)))


def in_its_family(model: Model) -> Model:
    """Add what a model's family tells about it, if bundled templates cover it."""
    if (member := member_of(model.title, model.config)) is None:
        return model
    return replace(
        model,
        architecture=FAMILIES[member.family].architecture,
        most_tokens=member.most_tokens,
        window=member.window,
        has_full_layers=WITHOUT_A_WINDOW in member.layers,
        is_grouped=member.widths.get("groups", 1) > 1,
        member=member,
    )
