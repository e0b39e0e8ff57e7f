"""Trace one eager training step, on shape-only tensors if the model allows that.

tracing           trace a step, whole and with chunks and tiles
batch, blocks     the call that is traced, and the modules that may be checkpointed
traced_pass       one forward and backward pass on stand-ins
recorder          what each operator allocates, and what autograd saves
meta_ops          operators on shape-only tensors, and a GPU's operators without a GPU
row_independence  which modules can be split into chunks or tiles
signing           a step's signature
optimizers        an optimizer's memory

`knaplab fit`'s templates come from template_jobs, template_tracer and symbolic.
"""
