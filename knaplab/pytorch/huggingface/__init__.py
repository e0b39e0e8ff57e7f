"""All that the planner knows about Hugging Face's models.

caches    their key-value caches, which a checkpoint cannot repeat
settings  their own checkpointing, their attention and their arguments
configs   a model and a batch from a ``config.json``. Only this one imports transformers.
"""
