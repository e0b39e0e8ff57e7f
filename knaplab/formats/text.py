"""Bytes into text, in the encodings that editors and spreadsheets save."""

import codecs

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
# UTF-32 comes first, as its mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}


def decode(data: bytes) -> tuple[str, list[str]]:
    """Return a file's text, and a note if its encoding had to be assumed."""
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidProblem(f"This is {what}.")
    encoding = _evident_encoding(data)
    try:
        return data.decode(encoding or "UTF-8").lstrip("\ufeff"), []
    except UnicodeDecodeError as error:
        if encoding:
            line = line_breaks(data[: error.start].decode(encoding, "replace")) + 1
            raise InvalidProblem(
                f"Line {line} is not valid {encoding}: the file is damaged or cut short, "
                "so save it again."
            ) from None
    # Almost any bytes pass as Windows-1252, which leaves only five of them undefined.
    text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise InvalidProblem("This is not a text file: give CSV, JSON or a TORCH_TRACE log.")
    if "\ufffd" in text:
        raise InvalidProblem("The file's encoding is not one that we read: save it as UTF-8.")
    return text, ["Read as Windows-1252: if names look wrong, save the file as UTF-8."]


def line_breaks(text: str) -> int:
    """Count line ends, of any system."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each Latin letter.
    even, odd = data[0:20:2].count(0), data[1:20:2].count(0)
    if max(even, odd) >= 2 and min(even, odd) == 0:
        return "UTF-16LE" if odd else "UTF-16BE"
    return None
