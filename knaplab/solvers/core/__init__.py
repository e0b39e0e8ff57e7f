"""The exact solver without a grid: dynamic programming on a core that grows from the break item.

Start from the greedy plan. Take the nearest undecided item from each side of the break in turn,
and keep every undominated way to flip those taken so far, until none could beat the best plan.

layout    the arrays that hold a search between bursts
sides     the next bundle of identical items worth trying
counts    bounds from the number of items in a plan
marginal  a guess at the best plan, from those bounds
search    the loop
driver    memory, time and the answer
"""

from knaplab.solvers.core.driver import solve, warm_up

__all__ = ["solve", "warm_up"]
