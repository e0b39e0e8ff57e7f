"""The graphs that `torch.compile` makes of a model, as knapsacks and as steps."""
