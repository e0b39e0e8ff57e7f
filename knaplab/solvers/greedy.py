"""Save by runtime per byte while there is room. The same order gives a true bound."""

import numpy as np

from knaplab.solvers.support import needs, ratios
from knaplab.solvers.support.compiled import kernel
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Answer, Instance, Integers, Mask, Records


def solve(instance: Instance, control: Control) -> Answer:
    control.require(
        needs.greedy(len(instance.memory)), "greedy", "Raise the cap, or plan fewer items."
    )
    return answer(instance)


def answer(instance: Instance) -> Answer:
    return Answer(best_plan(instance), linear_bound(instance), "greedy does not search")


def best_plan(instance: Instance) -> Mask:
    """The greedy plan, or the best single item where that saves more."""
    memory, runtime, _ = instance
    plan = topped_up(instance, np.zeros(len(memory), dtype=np.bool_))
    if runtime.max() > runtime.dot(plan):
        plan = topped_up(instance, np.arange(len(memory)) == runtime.argmax())
    return plan


def topped_up(instance: Instance, plan: Mask) -> Mask:
    """Drop the worst items until a plan fits, then add the best that still do."""
    memory, runtime, budget = instance
    order = np.argsort(-(runtime / memory), kind="stable")
    _fill(memory, order, budget - int(memory.dot(plan)), plan)
    return plan


def linear_bound(instance: Instance) -> int:
    """The runtime saved if the break item could be saved in part. No real plan does better."""
    items = np.empty(len(instance.memory), dtype=ratios.ITEM)
    memory, runtime, split = _break_totals(items, *instance)
    size, cost, _ = items[split].item()
    return int(runtime + (instance.budget - memory) * cost // size)


@kernel
def _fill(memory: Integers, order: Integers, room: int, plan: Mask) -> None:
    for item in order[::-1]:
        if room < 0 and plan[item]:
            plan[item], room = False, room + memory[item]
    for item in order:
        if memory[item] <= room and not plan[item]:
            plan[item], room = True, room - memory[item]


@kernel
def _break_totals(
    items: Records, memory: Integers, runtime: Integers, budget: int
) -> tuple[int, int, int]:
    ratios.load(items, memory, runtime)
    split, _, _ = ratios.find_break(items, budget, np.empty((len(items), 2), dtype=np.int64))
    used = saved = 0
    for item in items[:split]:
        used, saved = used + item.memory, saved + item.runtime
    return used, saved, split
