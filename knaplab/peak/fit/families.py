"""The families whose templates ship with knaplab, and which configurations those cover."""

import json
import lzma
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.peak.fit.configuration import Config, check_sizes, quantization_of
from knaplab.peak.fit.question import MOST_TOKENS, Variant
from knaplab.peak.fit.template import Part, Template

FOLDER = Path(__file__).with_name("templates")
SLIDING, FULL = "sliding_attention", "full_attention"
WITHOUT_A_WINDOW = 3  # The position in a template of such a layer, beside sliding ones.
UNTIED = "untied"

# The name in formulas of each field that is a width. The heads of queries are kv_heads*groups.
WIDTHS = {
    "vocab_size": "vocab",
    "hidden_size": "hidden",
    "intermediate_size": "mlp",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head",
    "num_local_experts": "experts",
    "num_experts_per_tok": "chosen",
    "moe_intermediate_size": "expert_mlp",
}
_ALIASES = {"num_experts": "num_local_experts", "n_layer": "num_hidden_layers"}
_ALIASES |= {"rope_scaling": "rope_parameters"}
# Whatever these hold, a step runs the same operators on the same sizes.
_WITHOUT_EFFECT = (
    "_name_or_path transformers_version model_type torch_dtype dtype use_cache bos_token_id "
    "eos_token_id pad_token_id cache_implementation initializer_range rms_norm_eps layer_norm_eps "
    "layer_norm_epsilon rope_theta rope_local_base_freq query_pre_attn_scalar max_window_layers "
    "router_aux_loss_coef pretraining_tp unsloth_fixed unsloth_version transformers.js_config "
    "is_llama_config rope_interleaved _sliding_window_pattern sliding_window_size n_ctx "
    "task_specific_params gradient_checkpointing quantization_config"
)
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_GELU = ("gelu", "gelu_pytorch_tanh", None)


@dataclass(frozen=True)
class Family:
    """A model type of transformers.

    Attributes
    ----------
    has_widths
        Whether its widths are symbols. If not, only the default ones are covered.
    sliding
        0 if no layer has a sliding window, 1 if all may, or else the period of those without one.
    is_fused
        Whether transformers gives it PyTorch's fused attention. Gemma 2's soft cap rules that out.
    traced, also
        The fields that were traced at other values than their defaults, and further values that
        make no difference.
    """

    architecture: str
    has_widths: bool = True
    sliding: int = 0
    is_fused: bool = True
    traced: Mapping[str, Any] = field(default_factory=dict)
    also: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


_GEMMA = {"hidden_act": _GELU, "hidden_activation": _GELU}
FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", sliding=1),
    "qwen2": Family("Qwen2ForCausalLM", also={"use_mrope": (False,)}),
    "qwen3": Family("Qwen3ForCausalLM"),
    "gemma": Family("GemmaForCausalLM", also=_GEMMA),
    "gemma2": Family("Gemma2ForCausalLM", sliding=2, is_fused=False, also=_GEMMA),
    "gemma3_text": Family("Gemma3ForCausalLM", sliding=6, also=_GEMMA),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", traced={"norm_topk_prob": True}),
    "gpt2": Family("GPT2LMHeadModel", has_widths=False),
    "bert": Family("BertForMaskedLM", has_widths=False),
    "vit": Family("ViTForImageClassification", has_widths=False, traced={"num_labels": 1000}),
}


class Member(NamedTuple):
    """A configuration that its family's templates cover. ``layers`` is as in `SizedTemplate`."""

    family: str
    widths: dict[str, float]
    layers: tuple[int, ...]
    most_tokens: int
    window: int

    def template(self, variant: Variant) -> Template | None:
        return _template(self.family, str(variant))


def member_of(name: str, given: Config) -> Member | None:
    """Place a configuration in its family. Return None if a field might change the traced step."""
    if (kind := given["model_type"]) not in FAMILIES:
        return None
    family = FAMILIES[kind]
    defaults, stated = (
        {_ALIASES.get(key, key): value for key, value in each.items()}
        for each in (_stored(kind).defaults, given)
    )
    config, traced = defaults | stated, defaults | dict(family.traced)
    free = {"num_hidden_layers", "architectures", "rope_parameters", "layer_types"}
    if family.has_widths:
        free |= {*WIDTHS, "num_attention_heads", "tie_word_embeddings", "max_position_embeddings"}
        free |= {"sliding_window"} | ({"sliding_window_pattern"} if family.sliding == 6 else set())
    others = (config.keys() | traced.keys()) - free - set(_WITHOUT_EFFECT.split())
    quantization = quantization_of(name, given)
    if not (
        all(_is_as_traced(key, config, traced, family) for key in others)
        and config.get("architectures") in (None, [], [family.architecture])
        and all(_is_plain_rope(given.get(key)) for key in ("rope_scaling", "rope_parameters"))
        and not (quantization and quantization.computes_in_float32)
        and not (quantization and quantization.skipped not in (None, ("lm_head",)))
    ):
        return None
    check_sizes(name, config)
    layers, window = _layers(name, config, family), config.get("sliding_window") or 0
    if layers is None or type(window) is not int or window < 0:
        return None
    most = _size(name, config, "max_position_embeddings") if family.has_widths else None
    most = most or config.get("max_position_embeddings") or config.get("n_positions", 0)
    widths = _widths(name, config) if family.has_widths else {}
    return Member(kind, widths, layers, min(most, MOST_TOKENS), window * (family.sliding > 0))


def _is_as_traced(key: str, config: Config, traced: Config, family: Family) -> bool:
    known = [*family.also.get(key, ()), *([traced[key]] if key in traced else [])]
    return config.get(key) in known


def _is_plain_rope(rope: Any) -> bool:
    """Whether rotary settings change only the table's values. Gemma has one for each layer type."""
    if not isinstance(rope, dict):
        return rope is None
    is_plain = rope.get("rope_type", rope.get("type", "default")) in _ROPE_TYPES
    inner = all(_is_plain_rope(rope.get(kind)) for kind in (SLIDING, FULL))
    return is_plain and inner and not {"partial_rotary_factor", "mrope_section"} & rope.keys()


def _layers(name: str, config: Config, family: Family) -> tuple[int, ...] | None:
    """Each layer's position in the template: the first, a later one, or one without a window."""
    period = config.get("sliding_window_pattern") or family.sliding
    count = _size(name, config, "num_hidden_layers")
    usual = [SLIDING if family.sliding > 1 and (n + 1) % period else FULL for n in range(count)]
    kinds = config.get("layer_types") or usual
    if family.sliding <= 1:
        is_covered = kinds == usual and not (family.sliding and config.get("layer_types"))
        return (1, *[2] * (count - 1)) if is_covered else None
    is_listed = isinstance(kinds, list) and len(kinds) == count and kinds[0] == SLIDING
    if not (is_listed and config["sliding_window"] and all(k in (SLIDING, FULL) for k in kinds)):
        return None
    return (1, *(2 if kind == SLIDING else WITHOUT_A_WINDOW for kind in kinds[1:]))


def _widths(name: str, config: Config) -> dict[str, float]:
    heads = _size(name, config, "num_attention_heads")
    head = _size(name, config, "hidden_size") // heads
    derived = {"num_key_value_heads": heads, "head_dim": head}
    config = config | {key: config.get(key) or value for key, value in derived.items()}
    widths = {symbol: _size(name, config, key) for key, symbol in WIDTHS.items() if key in config}
    groups, is_tied = heads // widths["kv_heads"], bool(config["tie_word_embeddings"])
    return {**widths, "groups": groups, UNTIED: not is_tied}


def _size(name: str, config: Config, key: str) -> int:
    if type(value := config[key]) is not int or value < 1:
        raise InvalidProblem(f"In {name}, {key} is {value!r:.40}: give a whole number above 0.")
    return value


class _Stored(NamedTuple):
    """A family's file. Most columns recur, so a part is the numbers of the lines that hold them."""

    defaults: Config
    templates: dict[str, dict[str, Any]]
    lines: list[bytes]


def write_family(kind: str, defaults: Config, templates: Mapping[Variant, Template]) -> None:
    lines: dict[str, int] = {}

    def line(value: object) -> int:
        return lines.setdefault(json.dumps(value, separators=(",", ":")), len(lines))

    def packed(part: Part) -> int:
        sizes = {name: line(column) for name, column in part.sizes.items()}
        return line([line(column) for column in (vars(part) | {"sizes": sizes}).values()])

    index = {
        str(variant): vars(template)
        | {name: list(map(packed, getattr(template, name))) for name in ("whole", "split")}
        for variant, template in templates.items()
    }
    text = "\n".join([*lines, json.dumps([defaults, index])])
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{kind}.xz").write_bytes(
        lzma.compress(text.encode(), preset=lzma.PRESET_EXTREME | 7)
    )


@cache
def _stored(kind: str) -> _Stored:
    *lines, last = lzma.decompress((FOLDER / f"{kind}.xz").read_bytes()).split(b"\n")
    defaults, templates = json.loads(last)
    return _Stored(defaults, templates, lines)


@cache
def _template(kind: str, key: str) -> Template | None:
    _, templates, lines = _stored(kind)

    def part(number: int) -> Part:
        numbers = zip(fields(Part), json.loads(lines[number]), strict=True)
        columns = {each.name: json.loads(lines[n]) for each, n in numbers}
        columns["sizes"] = {name: json.loads(lines[n]) for name, n in columns["sizes"].items()}
        return Part(**columns)

    if (stored := templates.get(key)) is None:
        return None
    parts: dict[str, Any] = {name: list(map(part, stored[name])) for name in ("whole", "split")}
    return Template(**stored | parts)
