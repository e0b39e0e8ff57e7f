"""`compile(budget=)`: our solvers inside PyTorch's own planner."""
