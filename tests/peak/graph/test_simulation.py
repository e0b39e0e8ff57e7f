import random
from dataclasses import replace

import numpy as np
import pytest

from knaplab import InvalidProblem
from knaplab.peak import example_step, simulate
from knaplab.peak.graph.annealing import find_twins
from knaplab.peak.graph.saved_set import blocks_of, checkpoint_blocks
from tests.peak.graph.toy_steps import chain, replay, tangled


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_a_plain_replay(seed):
    step, rng = tangled(seed), random.Random(seed)
    early = [t for t, op in enumerate(step.producer) if op < step.first_backward]
    for _ in range(10):
        kept = set(rng.sample(early, rng.randint(0, len(early))))
        plan = simulate(step, sorted(kept))
        assert (plan.peak, plan.flops) == replay(step, kept)
        timeline = plan.timeline()
        assert sum(timeline.memory.values()).max() == plan.peak
        assert sum(block.size for block in timeline.alive) == plan.peak


def test_saving_nothing_peaks_as_high_as_saving_everything():
    step = chain()
    everything, nothing = simulate(step, range(8)), simulate(step, [])
    assert (everything.peak, everything.flops) == (200, 0)
    assert (nothing.peak, nothing.flops) == (192, 7000)
    assert simulate(step, [1, 3, 5]).peak == 80


def test_the_timeline_tells_the_kinds_apart():
    timeline = simulate(chain(), [1, 3, 5]).timeline()
    assert timeline.turn == 8
    assert timeline.memory["saved"][timeline.turn] == 30
    assert timeline.memory["recomputed"].max() == 40
    assert not timeline.memory["recomputed"][: timeline.turn].any()
    assert timeline.memory["gradient"].tolist()[-2:] == [0, 1]
    assert timeline.alive[0] == ("temporary", "mm in layers.3.up", 40)


def test_the_steps_own_rules_win():
    step = chain(never_recomputed=[2], never_saved=[3])
    assert simulate(step, [3, 5]).saved == (2, 5)


def test_a_fused_result_takes_no_memory_unless_it_is_saved():
    step = chain(layers=1, reads=[[], [0], [], [2], [3]], pointwise=[0], reductions=[1])
    assert simulate(replace(step, pointwise=[]), []).peak == 50
    assert simulate(step, []).peak == 10
    assert simulate(replace(step, reads=[[], [0], [], [2, 0], [3]]), [0]).peak == 50


def test_layers_are_found_from_module_paths():
    assert find_twins(chain())[1, :8].tolist() == [2, 3, 4, 5, 6, 7, -1, -1]
    assert checkpoint_blocks(chain()).saved == (1, 3, 5)
    assert checkpoint_blocks(tangled(0)) is None
    assert blocks_of(["h.0.ln_1", "h.0.mlp.2", "head"]) == ["h.0", "h.0", ""]
    assert blocks_of(["stages.0.layers.1.conv", "stem"]) == ["stages.0.layers.1", ""]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"producer": [0]}, "producer has 1 entries but size has 5"),
        ({"size": [1, 1, -1, 1, 1]}, r"size\[2\] is -1"),
        ({"size": [1.5, 1, 1, 1, 1]}, "size holds fractions"),
        ({"size": [2**62] * 5}, "size adds up to more"),
        ({"modules": ["a"]}, "modules has 1 entries"),
        ({"reads": [[], [9], [], [], []]}, r"reads\[1\] holds 9"),
        ({"reads": [[1], [], [], [], []]}, "made later"),
        ({"producer": [0, 2, 1, 3, 4]}, "ascending"),
        ({"producer": [0, 1, 2, 3, 5]}, "indices of operations"),
        ({"first_backward": 6}, "first_backward is 6"),
        ({"movable": [3]}, "movable holds 3"),
        ({"stock": {2: []}}, "budgets from 0 to 1"),
        ({"measurements": [["a", "b"]]}, "planner, setting, peak, flops"),
    ],
)
def test_a_bad_step_names_its_fault(change, message):
    with pytest.raises(InvalidProblem, match=message):
        chain(layers=1, **change)


def test_a_saved_set_must_name_tensors():
    with pytest.raises(InvalidProblem, match="saved holds"):
        simulate(chain(), np.array([99]))


def test_simulate_takes_a_set():
    step = example_step("small-llama")
    assert simulate(step, set(step.stock[0.3])) == simulate(step, step.stock[0.3])
