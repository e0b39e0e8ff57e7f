"""How much a file may hold. Past these, it is refused before the costly work starts."""

import re
from itertools import islice

from knaplab.errors import InvalidProblem

MAX_FILE_BYTES = 256 * 2**20
MAX_ITEMS = 2_000_000
MAX_COLUMNS = 16_384
MAX_WORKBOOK_ELEMENTS = 200_000  # Excel allows 65,490 cell formats, of up to three elements each.
MAX_JSON_DEPTH = 32
MAX_JSON_VALUES = 16_000_000

_FILLED_LINE = re.compile(r"\S[^\r\n]*")


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidProblem(
            f"The file is over the limit of {MAX_FILE_BYTES // 2**20} MiB: keep only the items "
            "that you need, or cut a trace down with `grep -A1 min_cut_information`."
        )


def check_items(items: int) -> None:
    if items > MAX_ITEMS:
        raise InvalidProblem(
            f"The file is over the limit of {MAX_ITEMS:,} items: "
            "keep only those that you need, or pass arrays to knaplab.Problem."
        )


def check_lines(text: str, *, spare: int) -> None:
    """Refuse too many items, one to a line but for ``spare`` lines, without splitting the text."""
    most = MAX_ITEMS + spare
    if text.count("\n") + text.count("\r") >= most:
        lines = sum(1 for _ in islice(_FILLED_LINE.finditer(text), most + 1))
        check_items(lines - spare)
