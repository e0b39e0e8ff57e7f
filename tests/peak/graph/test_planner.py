import itertools
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from knaplab import InvalidProblem, OutOfMemory
from knaplab.peak import curve, search, simulate
from knaplab.peak.graph.saved_set import checkpoint_blocks
from knaplab.peak.graph.searching import undominated
from knaplab.peak.graph.step import example_step
from tests.peak.graph.toy_steps import chain, tangled


@pytest.mark.parametrize("seed", range(8))
def test_finds_the_optimum_of_a_tiny_step(seed):
    step = tangled(seed)
    early = [t for t, op in enumerate(step.producer) if op < step.first_backward]
    subsets = (s for size in range(len(early) + 1) for s in itertools.combinations(early, size))
    for best in undominated(simulate(step, saved) for saved in subsets):
        plan = search(step, best.peak, moves=6000)
        assert plan.peak <= best.peak
        assert plan.flops == best.flops
        assert plan.status == "feasible"


def test_never_recomputes_more_than_pytorch_or_a_checkpoint():
    step = example_step("small-llama")
    stock = undominated(simulate(step, saved) for saved in step.stock.values())
    for rival in (checkpoint_blocks(step), *stock):
        plan = search(step, rival.peak, moves=400)
        assert plan.peak <= rival.peak
        assert plan.flops <= rival.flops
    unaided = search(replace(step, stock={}), stock[0].peak)
    assert unaided.flops <= 0.9 * stock[0].flops


def test_a_second_search_only_improves_a_small_step(monkeypatch):
    step, limits = example_step("small-llama"), ["25 MB", "28 MB", "34 MB", "40 MB"]
    twice = [search(step, limit, moves=1000).flops for limit in limits]
    monkeypatch.setattr("knaplab.peak.graph.searching._SMALL_STEP_OPS", 0)
    once = [search(step, limit, moves=1000).flops for limit in limits]
    assert all(better <= first for better, first in zip(twice, once, strict=True))
    assert twice != once


def test_the_curve_never_rises_and_ends_at_no_recompute():
    step = example_step("small-llama")
    plans = curve(step, points=6, moves=3000)
    assert len(plans) > 3
    for lower, higher in itertools.pairwise(plans):
        assert lower.peak < higher.peak
        assert lower.flops >= higher.flops
    assert plans[0].peak < checkpoint_blocks(step).peak
    assert plans[-1].flops == 0
    assert all(simulate(step, plan.saved) == plan for plan in plans)


def test_keeps_the_steps_rules():
    step = chain(layers=8, never_recomputed=[4], never_saved=[7])
    for plan in curve(step, points=5, moves=900):
        assert 4 in plan.saved
        assert 7 not in plan.saved


def test_an_impossible_limit_names_one_that_works():
    step = example_step("small-llama")
    with pytest.raises(OutOfMemory, match=r"within 1 MB.*largest part.*gradients take") as caught:
        search(step, "1 MB", moves=3000)
    lowest = int(re.search(r"\(([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    assert search(step, lowest, moves=3000).peak <= lowest


def test_every_process_gets_the_same_plan():
    code = (
        "from knaplab.peak.graph.step import example_step; from knaplab.peak import search;"
        "print(search(example_step('small-llama'), '25 MB', moves=3000).saved)"
    )
    here = search(example_step("small-llama"), "25 MB", moves=3000)
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    there = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert there.strip() == str(here.saved)


@pytest.mark.parametrize(
    ("limit", "options", "message"),
    [("30%", {}, "limit is '30%'"), (-1, {}, "negative"), (99, {"moves": 0}, "moves is 0")],
)
def test_bad_arguments_are_named(limit, options, message):
    with pytest.raises(InvalidProblem, match=message):
        search(chain(), limit, **options)
