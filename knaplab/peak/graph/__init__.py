"""The records and the search of ``compile(peak=)``, which plans every tensor of a compiled graph.

step       one forward and backward graph, as plain arrays
files      steps in our JSON
bundled    the steps of real models
liveness   when each tensor lives, given those that are saved
plan       a saved set, and what it does to memory
structure  a step's blocks and repeated tensors
annealing  local search over saved sets
searching  the least recompute under a limit
"""
