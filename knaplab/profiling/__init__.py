"""Solvers measured in a worker process: single runs, races and sweeps."""
