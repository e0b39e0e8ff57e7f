"""The model and the search behind ``compile(peak=)``, which plans every tensor of a graph.

step       one forward and backward graph as plain arrays, and its files
saved_set  what a set of saved tensors does to memory
annealing  local search over saved sets
searching  the least recompute under a limit
"""
