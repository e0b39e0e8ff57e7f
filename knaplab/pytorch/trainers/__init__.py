"""`checkpoint` for a Hugging Face or TRL trainer. Importing this loads neither library.

planning       plan at once or at the first step, and report the plan
setup          what the trainer's arguments say about the device and the model
trainer_step   the trainer's loss, as a batch that can be traced
largest_batch  the largest batch that its data and its length limit can give
tokens         batches of tokens, made fuller, longer or smaller
"""
