"""Checkpoints in plain PyTorch. Joined into one file, these modules are `plan.code()`.

program       a plan as a list, and the function that sets it on a model
recompute     a checkpoint: one pass that saves nothing, and a second one for the backward pass
inputs        all that the first pass could read, kept for the second
state         a snapshot of modules' attributes and of the random generators
fingerprints  a few numbers from each tensor, to compare the two passes by
turns         threads that share a model
patch         the one way in which a module's ``forward`` is replaced

Only a plan with chunks or tiles needs the rest.

splitting     a plan's chunks and tiles as lists, and the function that sets them on a model
pieces        a function of rows, and its gradients, a few rows at a time
tiles         parts of a block, in such pieces
head          the module that makes the logits, put off
formula       how logits follow from hidden rows, and the loss in chunks
logits        the tensor that stands for them until they are needed

They import nothing else of knaplab's but `huggingface.caches`, and share no private name.
"""
