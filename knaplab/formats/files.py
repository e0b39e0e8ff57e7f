"""Bytes into text, in the encodings that editors and spreadsheets save.

How much a file may hold. Past these, it is refused before the costly work starts.

Writes that replace a file whole or not at all.
"""

import errno
import os
import re
import secrets
import shutil
from itertools import islice
from pathlib import Path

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
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_PLAIN = re.compile(r"[ -~\t\r\n]")


def decode(data: bytes) -> tuple[str, list[str]]:
    """Return a file's text, and a note if its encoding had to be assumed."""
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidProblem(f"This is {what}.")
    from charset_normalizer import from_bytes

    # Its own ranking is made for prose, and takes some UTF-8 tables for Windows-1252. So it only
    # lists the readings. Ours are mostly digits and delimiters, so the plainest is the right one.
    readings = from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        threshold=99,
        language_threshold=2,
        preemptive_behaviour=False,
    )
    best = max(readings, key=lambda r: (_plainness(str(r)), r.encoding != "cp1252"), default=None)
    text, is_assumed = str(best or ""), best is not None and best.encoding == "cp1252"
    if (
        (data and best is None)
        or not _plainness(text)
        or (is_assumed and re.search("^ï»¿|\0", text))
    ):
        raise InvalidProblem(
            "This is not a text file that we read, or it is damaged or cut short: "
            "save it as UTF-8 CSV or JSON."
        )
    note = "Read as Windows-1252: if names look wrong, save the file as UTF-8."
    return text.lstrip("\ufeff"), [note] * is_assumed


def _plainness(text: str) -> float:
    """The share of its two ends that is printable ASCII."""
    ends = (text[:1000] + text[-1000:]).replace("\ufeff", "")
    return len(_PLAIN.findall(ends)) / len(ends) if ends else 1


def line_breaks(text: str) -> int:
    """Count line ends, of any system."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the target, then rename over it. Links and permissions are kept."""
    target = Path(os.path.realpath(path))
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
        # The caller has never heard of the draft, so name their file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
