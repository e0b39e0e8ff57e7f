"""The errors and the warning that callers may catch, and advice that several messages share."""

INSTALL_TORCH = (
    'run `make torch` in a clone of knaplab, or: pip install "torch>=2.13" transformers peft'
)


class InvalidProblem(ValueError):
    """Input that cannot be used. The message names the field, item or line, and how to fix it."""


class InvalidPlan(ValueError):
    """A solver function gave no plan, or one that is over budget. The message says which."""


class OutOfMemory(MemoryError):
    """Work that cannot fit. The message says what is needed and what would fit."""


class PlanWarning(UserWarning):
    """A plan was changed, is not proved the best, or may not keep its limit."""
