"""What is read from any ``config.json`` without transformers: its sizes, and its quantization."""

from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import parse_json
from knaplab.formats.files import decode
from knaplab.units import format_size

Config = dict[str, Any]

MOST_BYTES = 4 * 2**20
# Each format, and the class of transformers that loads it dequantized.
DEQUANTIZED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth depths"
_WIDTHS = (
    "vocab_size hidden_size hidden_sizes n_embd d_model dim intermediate_size ffn_dim d_ff n_inner "
    "moe_intermediate_size num_attention_heads n_head num_heads num_key_value_heads head_dim "
    "num_experts_per_tok image_size patch_size sliding_window_pattern"
)
_LENGTHS = "max_position_embeddings n_positions max_target_positions max_source_positions"
_LARGEST = {
    **dict.fromkeys(f"{_DEPTHS} num_decoder_layers".split(), 512),
    **dict.fromkeys(_WIDTHS.split(), 2**22),
    **dict.fromkeys(_LENGTHS.split(), 2**31),
}
_AT_MOST = (
    ("num_experts_per_tok", "num_experts"),
    ("num_experts_per_tok", "num_local_experts"),
    ("num_attention_heads", "hidden_size"),
)


class Quantization(NamedTuple):
    """bitsandbytes's 4-bit weights. The defaults are QLoRA's.

    Attributes
    ----------
    is_double
        Whether the scales are quantized too.
    skipped
        The modules that are not quantized, or None for the head.
    """

    is_double: bool = True
    computes_in_float32: bool = False
    skipped: tuple[str, ...] | None = None

    @property
    def scale_bytes(self) -> float:
        """For each byte of weights. 64 weights share a scale, and 256 such scales share one."""
        return (1 + 4 / 256 if self.is_double else 4) / 32


def parsed(name: str, data: bytes) -> Config:
    """Parse and check a ``config.json``."""
    if len(data) > MOST_BYTES:
        raise InvalidProblem(f"{name} is over {format_size(MOST_BYTES)}, so it is no config.json.")
    try:
        config = parse_json(decode(data)[0])
    except InvalidProblem:
        config = None
    if not isinstance(config, dict):
        raise InvalidProblem(f"{name} is not a JSON object: give a Hugging Face config.json.")
    if not isinstance(config.get("model_type"), str):
        raise InvalidProblem(f'{name} has no "model_type": give a Hugging Face config.json.')
    check_sizes(name, config)
    quantization_of(name, config)
    return config


def check_sizes(name: str, config: Config) -> None:
    for field, value in config.items():
        if isinstance(value, dict) and field.endswith("config"):
            check_sizes(f"{name}'s {field:.40}", value)
        if field == "tie_word_embeddings" and not isinstance(value, bool | None):
            raise InvalidProblem(f"In {name}, {field} is {value!r:.40}: give true or false.")
        if field not in _LARGEST or value is None or (field, value) == ("n_inner", 0):
            continue
        numbers = value if isinstance(value, list) else [value]
        if not all(type(each) is int and 1 <= each <= _LARGEST[field] for each in numbers):
            raise InvalidProblem(
                f"In {name}, {field} is {value!r:.40}: give a whole number from 1 to "
                f"{_LARGEST[field]:,}."
            )
    sizes = {field: value for field, value in config.items() if type(value) is int}
    for smaller, larger in _AT_MOST:
        if sizes.get(smaller, 0) > sizes.get(larger, 2**31):
            raise InvalidProblem(f"In {name}, {smaller} is more than {larger}.")
    if sizes.get("num_attention_heads", 0) % sizes.get("num_key_value_heads", 1):
        raise InvalidProblem(
            f"In {name}, num_attention_heads is no multiple of num_key_value_heads."
        )


def dequantized_from(config: Config) -> str:
    """The format of weights that are only stored in it, and trained in 16 bits or more."""
    given = config.get("quantization_config")
    method = given.get("quant_method") if isinstance(given, dict) else None
    return next((name for name in DEQUANTIZED if name == method), "")


def quantization_of(name: str, config: Config) -> Quantization | None:
    """The weights' format in training, if the configuration names one. Any but 4-bit is refused."""
    if not (given := config.get("quantization_config")) or dequantized_from(config):
        return None
    fields = given if isinstance(given, dict) else {}
    method = fields.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not fields.get("load_in_4bit", fields.get("_load_in_4bit")):
        found = "not for 4 bits" if method == "bitsandbytes" else f"for {method!r:.40}"
        raise InvalidProblem(
            f"In {name}, quantization_config is {found}, and only bitsandbytes's 4-bit weights can "
            "be estimated. Ask about the model without it, or load it and call kt.checkpoint."
        )
    skipped = fields.get("llm_int8_skip_modules")
    return Quantization(
        bool(fields.get("bnb_4bit_use_double_quant")),
        "16" not in str(fields.get("bnb_4bit_compute_dtype")),
        tuple(map(str, skipped)) if isinstance(skipped, list) else None,
    )
