"""The two errors that callers are meant to catch."""


class InvalidProblem(ValueError):
    """Input that cannot be used. The message names the field, the item or line, and the mend."""


class OutOfMemory(MemoryError):
    """Work that cannot fit. The message says what is needed and what would fit."""
