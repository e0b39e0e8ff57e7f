"""What the algorithms stand on: exact integers, limits, shared kernels and child processes."""
