"""Plans for PyTorch's selective activation checkpoints, block by block. None of this needs torch.

record    one eager step: what it allocates, and what autograd saves
prices    what recomputing costs in time
points    that step with room for recomputing
choices   what can be done with a block, with its memory and its price
memory    the memory in use under a choice for each block
menus     the choices worth considering for each block
choosing  the cheapest choice from each menu that fits a limit
device    what a device holds besides the step
optimizers those known by name, and their memory
planning  the search for one record's choices
limits    from a record and a limit to a plan, margins included
splits    chunks and tiles, as a plan holds them
splitting the search for chunks and tiles, around that for checkpoints
signature what a plan was made for, and how a step differs from that
plan      the result, and its file
reading   that file, read and checked
code      the result as plain PyTorch
"""

from knaplab.peak.checkpoints.plan import CheckpointPlan, read_plan

__all__ = ["CheckpointPlan", "read_plan"]
