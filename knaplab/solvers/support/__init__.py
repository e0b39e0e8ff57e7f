"""What the algorithms share: exact integers, limits, numba kernels and child processes."""
