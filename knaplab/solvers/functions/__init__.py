"""Functions as solvers: the user's, and PyTorch's own four.

naming   from a name or a function to its row of the table
calling  the arguments of each form, and the plan in what it returns
files    FILE.py:FUNCTION, and the newest version of an edited function
listing  source text that defines a function again
"""
