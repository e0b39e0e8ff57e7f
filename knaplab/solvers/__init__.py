"""The knapsack algorithms. Importing this package loads none of them, nor numba."""
