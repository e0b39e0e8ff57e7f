"""Trace one eager training step, on shape-only tensors if the model allows that."""
