"""Plans for activation checkpoints, block by block, from a traced step. None of it needs torch."""
