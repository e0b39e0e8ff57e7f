"""What runs during training: checkpoints, and the loss and blocks in pieces, in plain PyTorch.

`CheckpointPlan.code` joins these modules into one file. So they import nothing else of knaplab's,
keep all imports at the top, and no two of them define the same top-level name.
"""
