"""Times are estimated for the card that is named, and count the host's share."""

import numpy as np
import pytest

from knaplab.peak.catalogue import CARDS, MODELS, card_called
from knaplab.peak.checkpoints.prices import prices_on
from knaplab.peak.checkpoints.splitting import WHOLE
from knaplab.peak.fit import Answer, Question, bundled_model


def planner_of(name, card, **question):
    return Answer(bundled_model(name), Question(card, **question)).split_planner


@pytest.mark.parametrize(
    ("called", "card"),
    [
        ("Tesla T4", "T4"),
        ("NVIDIA L4", "L4"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", ""),
        ("NVIDIA L40", ""),
        ("AMD Instinct MI300X", ""),
    ],
)
def test_a_card_is_known_by_cudas_name(called, card):
    assert card_called(called) == card


def test_each_card_has_its_own_speeds():
    assert all(min(card[1:5]) > 0 for card in CARDS.values())
    half, brain, single = (prices_on("cuda", "T4", d) for d in ("float16", "bfloat16", "float32"))
    assert half.flop < brain.flop == single.flop
    slow, fast = (
        planner_of("gpt2", card, batch=256, tokens=1024, precision="fp16").whole
        for card in ("T4", "H100")
    )
    assert 10 < slow.seconds(slow.every_block) / fast.seconds(fast.every_block) < 16


@pytest.mark.parametrize(("batch", "is_selective"), [(1, False), (64, True)])
def test_checkpoints_are_selective_only_where_the_card_hides_their_python(batch, is_selective):
    step = planner_of("qwen3-0.6b", "H100", batch=batch, tokens=512, lora=16)
    plan = step.plan(int(1.5 * step.whole.peak_with_every_block), chunks=False)
    assert plan.seconds > 0
    assert any(block.saved for block in plan.blocks) == is_selective
    hidden = step.whole.seconds(step.whole.every_block) == step.whole.seconds_without_checks()
    assert hidden == is_selective


@pytest.mark.parametrize("card", ["T4", "H100", "B200"])
@pytest.mark.parametrize("tokens", [256, 2048, 8192])
def test_no_plan_is_slower_than_a_checkpoint_of_every_block_that_fits(card, tokens):
    step = planner_of("llama3.2-1b", card, tokens=tokens, lora=16, precision="fp16", padded=True)
    whole = step.whole
    limits = np.linspace(1.03 * whole.peak_with_every_block, whole.peak_without_checkpoints, 5)
    seconds = [step.plan(int(limit), chunks=True).seconds for limit in limits]
    assert max(seconds) <= whole.seconds(whole.every_block)
    assert seconds == sorted(seconds, reverse=True)


def test_a_template_counts_the_calls_of_every_tile():
    step = planner_of("qwen3-0.6b", "H100", tokens=2048)
    whole = step.planner(WHOLE).trace.work.host
    two, four, eight, _ = (
        step.planner(WHOLE._replace(tiles=tiles)).trace.work.host for tiles in step._every_tiling()
    )
    assert whole < two < four
    assert eight - four == 2 * (four - two)


@pytest.mark.parametrize(("card", "precision"), [("H100", "bf16"), ("T4", "bf16"), ("L4", "fp32")])
def test_a_model_on_the_meta_device_is_planned_as_fit_plans_it(card, precision):
    torch = pytest.importorskip("torch")
    import knaplab.pytorch as kt
    from knaplab.peak.fit.models import Model, in_its_family
    from knaplab.pytorch import building

    fields = MODELS["llama3.2-1b"].config | {"num_hidden_layers": 3}
    config, shape = building.config_of(fields), (6, 8192 if card == "H100" else 512)
    with torch.device("meta"):
        model = building.build(config, precision, 0)
        batch = building.batch_for(config, torch.bfloat16, *shape)
    question = Question(card, *shape, precision, chunks=False)
    answer = Answer(in_its_family(Model("Llama", "llama", config=fields)), question)
    optimizer = torch.optim.AdamW(model.parameters())
    plan = kt.checkpoint(model, batch, memory=card, optimizer=optimizer, chunks=True)
    assert plan.kernels == "cuda"
    assert f"estimated for the {card}" in repr(plan)
    without = answer.split_planner.whole.peak_without_checkpoints
    assert plan.peak_without_checkpoints == pytest.approx(without, rel=0.01)
    assert plan.device.update == pytest.approx(answer.bare.update, rel=0.02)
    assert f'memory="{card}"' in answer.snippet()
    by_size = repr(kt.checkpoint(model, batch, memory="900 GB"))
    assert "estimated for a CPU" in by_size
    assert "give memory= a card's name" in by_size


def test_a_model_on_the_meta_device_follows_cudas_autocast():
    torch = pytest.importorskip("torch")
    import knaplab.pytorch as kt

    with torch.device("meta"):
        model, batch = torch.nn.Linear(64, 64), torch.randn(512, 64)
    torch.set_autocast_enabled("cuda", True)  # As torch.autocast does where there is a GPU.
    try:
        assert kt.checkpoint(model, batch, memory="T4").autocast == "float16"
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_model_on_the_cpu_takes_only_a_cards_size():
    torch = pytest.importorskip("torch")
    import knaplab.pytorch as kt

    plan = kt.checkpoint(torch.nn.Linear(4, 4), torch.randn(8, 4), memory="L4")
    assert plan.kernels == "cpu"
    assert "only the L4's size" in repr(plan)


def test_flash_attn_has_the_flops_of_pytorchs_attention():
    torch = pytest.importorskip("torch")
    from knaplab.pytorch.costs import CPU_ATTENTION, flops_of

    with torch.library._scoped_library("flash_flops", "DEF") as library:
        library.define("_flash_attn_forward(Tensor q, Tensor k, Tensor v) -> Tensor")
        library.define("_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v) -> Tensor")
        library.define(
            "_flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, int max_seqlen_k) -> Tensor"
        )
        heads, own = [torch.empty(2, 100, count, 16) for count in (8, 2, 2)], torch.ops.flash_flops
        usual = flops_of(CPU_ATTENTION.default, [each.transpose(1, 2) for each in heads], {}, None)
        packed = [each.flatten(0, 1) for each in heads]
        assert flops_of(own._flash_attn_forward.default, heads, {}, None) == usual > 0
        assert flops_of(own._flash_attn_varlen_forward.default, [*packed, 100], {}, None) == usual
        assert flops_of(own._flash_attn_backward.default, [None, *heads], {}, None) == 2.5 * usual
