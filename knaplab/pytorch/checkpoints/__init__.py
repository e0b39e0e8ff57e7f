"""`checkpoint`: PyTorch's selective activation checkpoints, planned for a limit and set in place.

blocks      which modules repeat
inputs      a batch, its loss and its shapes
shapes      operators on tensors without data
recorder    what each operator allocates, and what autograd saves
gpu         a GPU's kernels, for a trace without one
watching    one pass of a model, as a record
tracing     that pass without data, or on data if it must
optimizers  an optimizer's memory
planning    `checkpoint` itself
plain       a checkpoint of one block, in plain PyTorch
applying    a plan on a model, and the guards that keep it true
comparing   real steps under several plans
"""
