"""Names in cells: keeping them from being taken for a formula, or for a row of totals."""

import re

_FORMULA = r"\s*+[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r]"
# Not "sum" or "mean", which are also PyTorch operators.
_TOTAL = (
    r"\s*+(?:(?:grand |sub-? ?)?totals?|totale|totaal|total général|gesamt(?:summe|ergebnis)?|summe"
    r"|итого|всего|合计|总计|合計|합계|average)(?:[\s:(]|\Z)"
)
_IS_TOTAL = re.compile(_TOTAL, re.IGNORECASE)
_NEEDS_GUARD = re.compile(f"'*+(?:{_FORMULA}|{_TOTAL})", re.IGNORECASE)


def guard(name: str) -> str:
    """Put a spreadsheet's mark of plain text, an apostrophe, before a name that needs it."""
    return f"'{name}" if _NEEDS_GUARD.match(name) else name


def unguard(cell: str) -> str:
    """Undo `guard`."""
    return cell[1:] if cell.startswith("'") and _NEEDS_GUARD.match(cell) else cell


def is_total(cell: str) -> bool:
    return bool(_IS_TOTAL.match(cell))
