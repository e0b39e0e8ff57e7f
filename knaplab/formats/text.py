"""Bytes into text, in the encodings that editors and spreadsheets save."""

import re

from knaplab.errors import InvalidProblem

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
