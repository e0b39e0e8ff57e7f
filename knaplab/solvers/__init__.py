"""The knapsack algorithms. Importing this package loads none of them, nor numba.

A built-in solver is a module here with ``solve(instance, control) -> Incumbent``, and a row of the
same name in `registry`. `dispatch` gives it a presolved integer problem, and verifies its plan.
"""
