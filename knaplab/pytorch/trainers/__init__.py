"""`checkpoint` for a Hugging Face or TRL trainer. Nothing here imports either library.

planning  the call, and the plan that it sets or puts off
setup     what the trainer's arguments say about the device, and what `train` does to the model
step      the trainer's own loss, as a batch that can be traced
snapshots what planning must not change in the trainer and the user's functions
largest   the largest batch that its data and its length limit can give
rows      the search of a data set for that batch
tokens    batches of tokens: fuller, longer, or with fewer rows
report    the summary, and the advice if nothing fits
"""
