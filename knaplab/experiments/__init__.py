"""Solvers measured in a worker process: runs, races, sweeps and checks, and their display."""
