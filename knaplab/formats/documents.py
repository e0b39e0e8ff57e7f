"""The JSON around everything that we write (format, version, kind), and safe parsing."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.files import MAX_JSON_DEPTH, MAX_JSON_VALUES, check_size

FORMAT = "knaplab"
# The newest version of each kind of file that has more than one.
VERSIONS = {"checkpoint plan": 3}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE = 2**20


def seal(kind: str, fields: Mapping[str, Any], version: int = 1) -> bytes:
    """Write fields under the envelope, one to a line so that files compare well."""
    document = {"format": FORMAT, "version": version, "kind": kind, **fields}
    encode = json.JSONEncoder(allow_nan=False, default=_plain_number).encode
    lines = (f" {encode(key)}: {encode(value)}" for key, value in document.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def has_envelope(document: Any) -> bool:
    """Whether a document claims a format. A table may have a column called "format", too."""
    return isinstance(document, dict) and isinstance(document.get("format"), str)


def unseal(document: Any) -> tuple[str, dict[str, Any]]:
    """Check a parsed document's envelope, and return its kind and its other fields."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidProblem(
            f'This JSON is not a knaplab file: one is an object with "format": "{FORMAT}", '
            '"version": 1, "kind": "problem", and the lists "memory" and "runtime".'
        )
    version, kind = document.get("version"), document.get("kind")
    newest = VERSIONS.get(str(kind), 1)
    if type(version) is not int or version < 1:
        raise InvalidProblem(f'"version" is {version!r:.60}: give a whole number, now {newest}.')
    if version > newest:
        raise InvalidProblem(
            f"The file is in version {version!r:.20} of the format, which is newer than this "
            f"knaplab reads (up to {newest}): upgrade knaplab."
        )
    if not isinstance(kind, str):
        raise InvalidProblem(f'"kind" is {kind!r:.60}: give text, such as "problem".')
    return kind, {k: v for k, v in document.items() if k not in ("format", "version", "kind")}


def parse_json(text: str) -> Any:
    """Parse JSON within the limits, refusing repeated keys."""
    check_size(len(text))
    _check_structure(text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        advice = "it looks cut short, so copy it again" if cut else "fix it there, or copy it again"
        raise InvalidProblem(
            f"Line {error.lineno}, column {error.colno}: the JSON is broken "
            f"({error.msg.removesuffix(' at')}): {advice}."
        ) from None
    except InvalidProblem:
        raise
    except ValueError:
        raise InvalidProblem(
            "The JSON has a number with thousands of digits: use a larger unit."
        ) from None


def _check_structure(text: str) -> None:
    """Measure depth and count values from the punctuation, before any object is built."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth = values = 0
    quoted = False
    for start in range(0, len(marks), _SLICE):
        part = marks[start : start + _SLICE]
        in_string = np.logical_xor.accumulate(part == ord('"')) ^ quoted
        part, quoted = part[~in_string], in_string[-1]
        opens = (part == ord("[")) | (part == ord("{"))
        steps = opens.astype(np.int8) - ((part == ord("]")) | (part == ord("}")))
        if depth + steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
            raise InvalidProblem(
                f"The JSON is nested past the limit of {MAX_JSON_DEPTH} levels: "
                "give each column as a flat list."
            )
        depth += int(steps.sum())
        values += int(np.count_nonzero(opens | (part == ord(","))))
        if values > MAX_JSON_VALUES:
            raise InvalidProblem(
                f"The JSON is over the limit of {MAX_JSON_VALUES:,} values: "
                "keep only the items that you need."
            )


def _plain_number(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InvalidProblem(f"The JSON gives {key!r:.60} twice: keep one.")
        fields[key] = value
    return fields
