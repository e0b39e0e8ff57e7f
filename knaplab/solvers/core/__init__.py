"""The exact solver without a grid: dynamic programming on a core that grows from the break item.

Start from the greedy plan. Take the nearest undecided item from each side of the break in turn,
and keep every undominated way to flip those taken so far, until none could beat the best plan.

layout    the arrays that hold a search between bursts
sides     the next bundle of identical items worth trying
counts    bounds from the number of items in a plan
marginal  a guess at the best plan, from those bounds
search    the loop
driver    memory, time and the answer

Where many items share one ratio, the bounds prune nothing. The driver then tries other exact ways:

detours   which of them to try, and for how long
flips     what the bounds have left open
halves    two lists that meet in the middle
residues  a bound from the sizes modulo a common factor
coarse    the grid, where the sizes nearly lie on one
swaps     exchanges that fill the last bytes
"""

from knaplab.solvers.core.driver import solve, warm_up

__all__ = ["solve", "warm_up"]
