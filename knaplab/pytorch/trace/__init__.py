"""`checkpoint`: selective activation checkpoints, planned for a limit and set in place.

planning    `checkpoint` itself
request     what was asked for, and a plan that answers it
applying    a plan on a model, and off it
guard       the hooks and patches that run that plan
checks      each step, checked against it
signatures  what a step is, for comparing it with the planned one
passes      the forward passes that wait for their backward pass
plans       what happens to a step that no plan covers
comparing   real steps under several plans

The trace:

tracing     one pass without data, or on data if it must
watching    that pass, as a record
recorder    what each operator allocates, and what autograd saves
shapes      operators on tensors without data
draws       random numbers that decide what runs
gpu         a GPU's kernels, for a trace without one
blocks      which modules repeat
inputs      a batch and its loss
optimizers  an optimizer's memory
"""
