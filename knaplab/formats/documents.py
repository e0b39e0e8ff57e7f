"""Our JSON files: the one place that writes them, opens them and upgrades old ones.

Each is an object with "format", "version" and "kind", followed by the fields of its kind.
"""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import EnumType
from functools import cache
from itertools import repeat
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.files import MAX_JSON_DEPTH, MAX_JSON_VALUES, check_size, decode

FORMAT = "knaplab"
# The current version of each kind of file, and what opens it.
KINDS = {
    "problem": (1, "knaplab.read"),
    "problems": (1, "knaplab.read"),
    "solution": (1, "knaplab.read"),
    "runs": (1, "knaplab.read_runs, or Open runs"),
    "step": (2, "knaplab.peak.read_step, or the Peak tab"),
    "checkpoint plan": (4, "knaplab.pytorch.apply"),
}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE, _LARGEST = 2**20, sys.float_info.max
_WANTED = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_WANTED |= {list: "a list", tuple: "a list", dict: "an object"}


def dump_document(kind: str, fields: Mapping[str, Any]) -> bytes:
    """Return a file in its kind's current version, one field to a line so that diffs are short."""
    document = {"format": FORMAT, "version": KINDS[kind][0], "kind": kind, **fields}
    encode = json.JSONEncoder(allow_nan=False, default=_plain_number).encode
    lines = (f" {encode(key)}: {encode(value)}" for key, value in document.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def load_document(data: bytes, kind: str, *, is_limited: bool = True) -> dict[str, Any]:
    """Return the fields of a file that must be of one kind, upgraded to the current version."""
    if is_limited:
        check_size(len(data))
    text = decode(data)[0]
    if not text.lstrip().startswith(("{", "[")):
        raise InvalidProblem(f"This is not JSON: give a JSON file of the kind {kind!r}.")
    return fields_of(parse_json(text, is_limited=is_limited), kind)


def fields_of(document: Any, *kinds: str) -> dict[str, Any]:
    """`load_document`, for JSON that is already parsed and may be of any of some kinds."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidProblem(
            f'This JSON is not a knaplab file: give an object with "format": "{FORMAT}", '
            f'"version": {KINDS[kinds[0]][0]} and "kind": "{kinds[0]}", beside its own fields.'
        )
    version, kind = document.get("version"), document.get("kind")
    newest, opener = KINDS.get(str(kind), (1, ""))
    if type(version) is not int or version < 1:
        raise InvalidProblem(f'"version" is {version!r:.60}: give a whole number, now {newest}.')
    if version > newest and (kind in kinds or not opener):
        raise InvalidProblem(
            f"The file is in version {version!r:.20} of the format, which is newer than this "
            f"knaplab reads (up to {newest}): upgrade knaplab."
        )
    if kind not in kinds:
        advice = f"open it with {opener}" if opener else 'correct its "kind"'
        raise InvalidProblem(f"The file is of the kind {kind!r:.40}, not {kinds[0]!r}: {advice}.")
    fields = {k: v for k, v in document.items() if k not in ("format", "version", "kind")}
    return _upgraded(kind, fields)


def _upgraded(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that older files lack. Each kind's own reader then checks all of them."""
    if kind == "checkpoint plan":  # Version 3 added chunks and tiles.
        signature = _upgraded_signature(fields.get("signature"))
        return {"chunks": None, "tiles": []} | fields | {"signature": signature}
    if kind == "runs" and isinstance(runs := fields.get("runs"), list):
        runs = [_upgraded_run(run) if isinstance(run, dict) else run for run in runs]
        return {"problems": []} | fields | {"runs": runs}
    return fields


def _upgraded_signature(signature: Any) -> Any:
    """Version 2 added the signature, and version 4 put ``inputs`` in place of its ``load``."""
    if not isinstance(signature, dict) or "inputs" in signature:
        return signature
    # With no known inputs the first step is traced, which is of no use without the user's loss.
    inputs: Any = None if signature.get("has_own_loss") else {}
    return {name: value for name, value in signature.items() if name != "load"} | {"inputs": inputs}


def _upgraded_run(run: dict[str, Any]) -> dict[str, Any]:
    """Early runs have no origin. The Scaling tab named their experiment in the problem instead."""
    try:
        label = re.findall(r"^\d+\. (sweep|map|claims)", run["problem"]["about"]["experiment"])[0]
    except (LookupError, TypeError):
        label = ""
    origin = {"experiment": label, "date": "", "definition": ""}
    return {"printed": "", "reason": "", "origin": origin} | run


def typed(value: Any, kind: Any, name: str, signed: bool = False) -> Any:
    """Check a parsed field against a type annotation, and build a value of that type.

    Numbers must be finite, and not negative unless ``signed``. A NamedTuple or a dataclass is read
    from an object, or from a list of its fields.
    """
    origin, inner, hints = _parts_of(kind)
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        if kind not in (int, float) or (-_LARGEST if signed else 0) <= value <= _LARGEST:
            return value
    elif origin is UnionType:
        is_absent = value is None and NoneType in inner
        return (
            None if is_absent else typed(value, float if float in inner else inner[0], name, signed)
        )
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(typed(each, inner[0], name, signed) for each in value)
    elif origin is dict and isinstance(value, dict):
        return {key: typed(each, inner[1], name, signed) for key, each in value.items()}
    elif isinstance(kind, EnumType) and value in list(kind):
        return kind(value)
    elif hints and isinstance(value, list) and len(value) == len(hints):
        return kind(*map(typed, value, hints.values(), repeat(name), repeat(signed)))
    elif hints and isinstance(value, dict):
        if unknown := sorted(value.keys() - hints.keys()):
            advice = "remove it, or upgrade knaplab"
            raise InvalidProblem(f'"{name}" has the unknown field {unknown[0]!r:.40}: {advice}.')
        return kind(**{key: typed(value.get(key), hints[key], key, signed) for key in hints})
    wanted = " or ".join(kind) if isinstance(kind, EnumType) else _WANTED.get(origin or kind)
    found = "is missing" if value is None else f"has {value!r:.60}"
    sign = ", zero or more" if kind in (int, float) and not signed else ""
    raise InvalidProblem(f'"{name}" {found}: give {wanted or ", ".join(hints)}{sign}.')


@cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A type's origin and arguments, and the types of its fields if it has any."""
    hints = get_type_hints(kind) if is_dataclass(kind) or hasattr(kind, "_fields") else {}
    return get_origin(kind), get_args(kind), hints


def parse_json(text: str, first_line: int = 1, *, is_limited: bool = True) -> Any:
    """Parse JSON, refusing repeated keys. Errors count from ``first_line``.

    Its depth is always limited, and with ``is_limited`` its length too.
    """
    if is_limited:
        check_size(len(text))
    _check_structure(text, is_limited)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        advice = "it looks cut short, so copy it again" if cut else "fix it there, or copy it again"
        raise InvalidProblem(
            f"Line {error.lineno + first_line - 1}, column {error.colno}: the JSON is broken "
            f"({error.msg.removesuffix(' at')}): {advice}."
        ) from None
    except InvalidProblem:
        raise
    except ValueError:
        raise InvalidProblem(
            "The JSON has a number with thousands of digits: use a larger unit."
        ) from None


def _check_structure(text: str, is_limited: bool) -> None:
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
        if is_limited and values > MAX_JSON_VALUES:
            raise InvalidProblem(
                f"The JSON is over the limit of {MAX_JSON_VALUES:,} values: "
                "keep only the items that you need. For runs, knaplab.read_runs has no such limit."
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
