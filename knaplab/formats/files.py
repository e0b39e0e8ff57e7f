"""Files as bytes and text: the limits on their size, decoding, and atomic writes."""

import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from knaplab.errors import InvalidProblem

# A file past one of these is refused before the costly work starts.
MAX_FILE_BYTES = 256 * 2**20
MAX_ITEMS = 2_000_000
MAX_COLUMNS = 16_384
MAX_WORKBOOK_ELEMENTS = 200_000  # Excel allows 65,490 cell formats, of up to three elements each.
MAX_JSON_DEPTH = 32
MAX_JSON_VALUES = 16_000_000

_FILLED_LINE = re.compile(r"\S[^\r\n]*")
_ENCODINGS = ["utf-8", "windows-1252"]  # For a file without a byte-order mark.
_AS_CSV = "save the sheet as CSV"
_NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": f"an old or encrypted Excel workbook: {_AS_CSV} or .xlsx",
    b"\x1f\x8b": "a gzip archive: unpack it",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive: unpack it",
    b"\xfd7zXZ": "an xz archive: unpack it",
    b"%PDF-": "a PDF: save the table as CSV",
    b"PAR1\x15": "a Parquet table: save it as CSV",
    b"<?xml": f"XML: {_AS_CSV}",
}
_WEB_PAGE = re.compile(rb"\s*+<(?:!doctype html|html[\s>])", re.IGNORECASE)

# `decode` words its own errors, so keep the library's warning off standard error.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a file's name before the message of any `InvalidProblem` that is raised inside."""
    try:
        yield
    except InvalidProblem as error:
        raise InvalidProblem(f"{name}: {error}" if name else str(error)) from None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Read a file, but no more of it than `check_size` needs to refuse it."""
    with Path(path).expanduser().open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)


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


def decode(data: bytes) -> tuple[str, list[str]]:
    """Return a file's text, and a note if its encoding had to be assumed."""
    from bs4 import UnicodeDammit

    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidProblem(f"This is {what}.")
    if _WEB_PAGE.match(data):
        if b"<h1>knaplab report</h1>" not in data:
            raise InvalidProblem("This is a web page: save its table as CSV.")
        raise InvalidProblem(
            "This is a knaplab report: open it in a browser, and press 'Save the runs as JSON' "
            "for a file that knaplab.read_runs and the dashboard open."
        )
    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    # The library never fails: it guesses another encoding, or replaces bytes. Refuse both.
    allowed = [mark] if (mark := decoded.detector.sniffed_encoding) else _ENCODINGS
    is_guessed = encoding not in allowed or decoded.contains_replacement_characters
    # Binary files, and UTF-16 without a byte-order mark, show as zeros. A later cell may hold one.
    if text and (is_guessed or "\0" in (text if encoding == "windows-1252" else text[:20])):
        raise InvalidProblem(
            "This is not a text file that we read, or it is damaged or cut short: "
            "save it as UTF-8 CSV or JSON."
        )
    note = "Read as Windows-1252: if names look wrong, save the file as UTF-8."
    return text.lstrip("\ufeff"), [note] if encoding == "windows-1252" else []


def line_breaks(text: str) -> int:
    """Count line ends, of any system."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def check_output(path: Path, endings: Sequence[str], *inputs: Path) -> None:
    """Refuse an output path before long work, if writing it would fail or replace an input."""
    if not path.name.lower().endswith(tuple(endings)) or path.is_dir():
        raise InvalidProblem(f"Cannot write {str(path)!r}: end the name in {' or '.join(endings)}.")
    if not path.parent.is_dir():
        raise InvalidProblem(f"Cannot write {str(path)!r}: make its folder first.")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InvalidProblem(f"The output would replace {str(path)!r}: give -o another name.")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the target, then rename over it. Links and permissions are kept."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    draft = target.with_name(f".knaplab-{secrets.token_hex(8)}.tmp")
    try:
        # A rename needs only the folder's permission. For root, access() is always true.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise OSError(
                errno.EACCES, "The file is read-only: give another name, or allow writing"
            )
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        # Name the caller's file, not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
