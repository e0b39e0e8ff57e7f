"""The search against every possible choice, and against SciPy's integer programming."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")


from knaplab.bench.architectures import build
from knaplab.peak.checkpoints import choosing
from knaplab.peak.checkpoints.menus import Menu
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.request import Request


def random_menus(random, calls, choices):
    def menu():
        time, held, top = random.integers(1, 100, (3, choices))
        time[0], held[1], top[1] = 0, 0, top[1:].min()
        return Menu(list(range(choices)), time, held - (np.arange(choices) == 0), top, [])

    return [menu() for _ in range(calls)]


@pytest.mark.parametrize("seed", range(40))
def test_a_proof_is_never_false_and_a_plan_is_never_missed(seed):
    random = np.random.default_rng(seed)
    menus, limit = random_menus(random, 5, 4), int(random.integers(40, 300))
    fitting = [p for p in itertools.product(range(4), repeat=5) if choosing._fits(menus, p, limit)]
    picks = choosing.choose(menus, range(5), limit)
    assert (picks is not None) == bool(fitting) == (choosing.lowest_limit(menus) <= limit)
    if fitting:
        assert choosing._time(menus, picks) == min(choosing._time(menus, p) for p in fitting)
        proved = [p for p in fitting[::20] if choosing.is_best(menus, p, limit)]
        assert all(choosing._time(menus, p) == choosing._time(menus, picks) for p in proved)


def test_a_best_plan_is_proved_where_saving_raises_no_top():
    menus = random_menus(np.random.default_rng(0), 8, 4)
    menus = [menu._replace(window_peak=np.full(4, 10)) for menu in menus]
    picks = choosing.choose(menus, range(8), 100)
    assert choosing.is_best(menus, picks, 100)
    assert not choosing.is_best(menus, [1] * 8, 100)


@pytest.mark.parametrize("seed", range(5))
def test_long_chains_agree_with_integer_programming(seed):
    menus = random_menus(np.random.default_rng(seed), 30, 8)
    ours, theirs = (
        choosing.choose(menus, range(30), 700),
        choosing._by_ilp(menus, range(30), 700),
    )
    assert choosing._time(menus, ours) == choosing._time(menus, theirs)


@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize("name", ["Llama", "T5", "ResNet"])
def test_the_menus_never_promise_less_than_the_simulation(name, accumulate):
    model, batch = build(name, width=64, batch=2, tokens=64, layers=4)
    request = Request.of(model, "min", None, None, accumulate, None, None)
    planning, random = request.planning(model, Batch.of(batch)), np.random.default_rng(0)
    for _ in range(30):
        picks = [int(random.integers(len(m.choices)) * random.integers(2)) for m in planning.menus]
        simulated = planning.usage(planning._choices(picks)).peak
        assert not choosing._fits(planning.menus, picks, simulated - 1)
        assert choosing._fits(planning.menus, picks, int(1.06 * simulated))
