"""Solvers measured in a worker process: single runs, sweeps, and the published claims."""
