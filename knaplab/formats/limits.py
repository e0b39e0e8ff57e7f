"""How much a file may hold. Past these, it is refused before the costly work starts."""

from knaplab.errors import InvalidProblem

MAX_FILE_BYTES = 256 * 2**20
MAX_ITEMS = 2_000_000
MAX_JSON_DEPTH = 32


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidProblem(
            f"The file is over the limit of {MAX_FILE_BYTES // 2**20} MiB: "
            "keep only the items that you need, or pass arrays to knaplab.Problem."
        )


def check_items(items: int) -> None:
    if items > MAX_ITEMS:
        raise InvalidProblem(
            f"The file has more than {MAX_ITEMS:,} items, which is the limit: "
            "keep only those that you need, or pass arrays to knaplab.Problem."
        )
