"""Which configurations the bundled templates answer, and which are refused. No torch is needed."""

import json
import lzma
import re

import pytest

from knaplab import InvalidProblem
from knaplab.peak.catalogue import MODELS
from knaplab.peak.fit import Answer, Question, bundled_model, traced_model
from knaplab.peak.fit.families import FAMILIES, FOLDER
from knaplab.peak.fit.models import configured

LLAMA = MODELS["llama3.1-8b"].config
USUAL_FIELDS = {
    "architectures": ["LlamaForCausalLM"],
    "attention_bias": False,
    "eos_token_id": [128_001, 128_008],
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_scaling": {"factor": 8.0, "rope_type": "llama3"},
    "rope_theta": 500_000.0,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.42.3",
}
FOUR_BIT = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_compute_dtype": "bfloat16",
    "bnb_4bit_use_double_quant": True,
}
ASKED = Question("80 GB", lora=16)


def model(config):
    return configured("config.json", json.dumps(config).encode())


def test_a_usual_configuration_is_only_its_sizes():
    answers = [
        Answer(each, ASKED) for each in (model(LLAMA | USUAL_FIELDS), bundled_model("llama3.1-8b"))
    ]
    assert answers[0].bytes == answers[1].bytes


def test_a_bundled_models_name_on_the_hub_is_not_fetched():
    assert traced_model("meta-llama/Llama-3.1-8B", ASKED) is bundled_model("llama3.1-8b")


@pytest.mark.parametrize(
    "field",
    [
        {"attention_bias": True},
        {"attention_dropout": 0.1},
        {"hidden_act": "gelu_new"},
        {"output_hidden_states": True},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        {"a_field_from_next_year": 1},
        {"model_type": "qwen3", "use_sliding_window": True},
        {"model_type": "gemma3_text", "layer_types": ["full_attention"] * 32},
        {"quantization_config": FOUR_BIT | {"llm_int8_skip_modules": ["mlp"]}},
        {"quantization_config": FOUR_BIT | {"bnb_4bit_compute_dtype": "float32"}},
    ],
    ids=str,
)
def test_a_field_that_no_template_covers_needs_a_real_trace(field):
    assert not model(LLAMA | field).knows(ASKED)


def test_a_configurations_quantization_counts():
    double, single = (
        Answer(model(LLAMA | {"quantization_config": FOUR_BIT | more}), ASKED)
        for more in ({}, {"bnb_4bit_use_double_quant": False})
    )
    assert double.bytes == Answer(model(LLAMA), ASKED).but(quantize="4bit").bytes
    scales = 6_979_321_856 // 64
    assert single.bytes - double.bytes == pytest.approx(scales * (4 - 1 - 4 / 256))
    with pytest.raises(InvalidProblem, match="cannot be trained"):
        double.but(lora=0)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"num_hidden_layers": -3}, "num_hidden_layers is -3"),
        ({"num_hidden_layers": 1e9}, "num_hidden_layers is 1000000000.0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_hidden_layers": None}, "num_hidden_layers is None"),
        ({"hidden_size": "4096"}, "hidden_size is '4096'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"vocab_size": [1, 2]}, "vocab_size is"),
        ({"num_key_value_heads": 5}, "no multiple of num_key_value_heads"),
        ({"model_type": "xlnet", "max_position_embeddings": -1}, "max_position_embeddings is -1"),
        ({"model_type": "llava", "text_config": {"n_layer": 0}}, "text_config, n_layer is 0"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "is for 'awq'"),
        ({"quantization_config": {"load_in_8bit": True}}, "is not for 4 bits"),
    ],
    ids=str,
)
def test_a_field_that_makes_no_sense_is_refused_by_name(field, message):
    with pytest.raises(InvalidProblem, match=message):
        model(LLAMA | field)


@pytest.mark.parametrize(
    "data", [b"", b"memory,runtime\n1,2\n", b"[]", b"\xff\xfe\x00", b"[" * 10**5]
)
def test_another_kind_of_file_is_named_as_that(data):
    with pytest.raises(InvalidProblem, match=r"^a\.csv is not a JSON object: give a Hugging Face"):
        configured("a.csv", data)


@pytest.mark.parametrize("kind", [kind for kind, each in FAMILIES.items() if each.has_widths])
def test_every_size_of_a_family_was_factored(kind):
    """A sum of widths would leave a large number in a formula."""
    text = lzma.decompress((FOLDER / f"{kind}.xz").read_bytes()).decode().rpartition("\n")[0]
    coefficients = {float(each) for each in re.findall(r'(?:"|\+ )([\d.]+)(?=\*|",(?!\d))', text)}
    assert 0 < max(coefficients) <= 3 * 5056  # Some states of the random generator.


def test_a_missing_size_is_named_among_the_assumptions():
    lacking = {name: value for name, value in LLAMA.items() if name != "num_hidden_layers"}
    said = [" ".join(Answer(model(each), ASKED).assumptions()) for each in (LLAMA, lacking)]
    assert ["lacks num_hidden_layers" in each for each in said] == [False, True]
