"""The layouts of published 0/1 knapsack benchmarks. Profit is runtime, and weight is memory."""

import re
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from knaplab.errors import InvalidProblem
from knaplab.formats.files import check_items, check_lines
from knaplab.formats.problems import Draft, Entry
from knaplab.formats.tables.notation import Column, parse_columns
from knaplab.units import parse_size

_Line = tuple[int, str]

_NUMBERS = re.compile(r"[-+]?\.?\d[-+.\deE\s]*+", re.ASCII)
_SETTING = re.compile(r"(n|c|z|time)\s++([-+.\deE]++),*+", re.ASCII)
_FILLED_LINE = re.compile(r"\S[^\n]*+")
_LINES_AROUND_ITEMS = 6
_MAX_INSTANCES = 100_000
_CUT_SHORT = "copy the file again if it was cut short"


def find_benchmarks(text: str, title: str) -> list[Entry] | None:
    """Return the instances of a file in one of the layouts below, or None for other text."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    head = [content for _, content in islice(_lines(text), 3)]
    if len(head) == 3 and head[1][0] == "n" and all(map(_SETTING.fullmatch, head[1:])):
        check_lines(text, spare=_LINES_AROUND_ITEMS)
        return _find_named(text)
    if not head or not all(map(_NUMBERS.fullmatch, head[:2])):
        return None
    widths = [len(content.split(maxsplit=3)) for content in head[:2]]
    if widths[0] > 2:
        return None
    parse: Callable[[Iterator[_Line]], Draft]
    if widths[0] == 2:
        parse = _parse_count_and_capacity
    else:
        parse = _parse_capacity_last if widths[-1] == 3 else _parse_capacity_second
    if parse is not _parse_capacity_last and _is_capacity_first(text, widths[0]):
        parse = partial(_parse_capacity_first, parse)
    return [Entry("", lambda: _titled(parse(_lines(text)), title))]


def _is_capacity_first(text: str, width: int) -> bool:
    """Whether the second number, and not the first, is the count of the lines that follow."""
    check_lines(text, spare=_LINES_AROUND_ITEMS)
    lines = _FILLED_LINE.findall(text)
    numbers, items = " ".join(lines[: 3 - width]).split(), lines[3 - width :]
    if items and len(items[-1].split(maxsplit=2)) != 2:  # A published plan.
        items.pop()
    return len(numbers) == 2 and numbers[0] != numbers[1] == str(len(items))


def _parse_capacity_first(
    parse: Callable[[Iterator[_Line]], Draft], lines: Iterator[_Line]
) -> Draft:
    """Either layout with its first two numbers the other way round."""
    line, content = next(lines)
    swapped = [(line, " ".join(reversed(content.split())))]
    if len(content.split()) == 1:
        swapped.insert(0, next(lines))
    draft = parse(chain(swapped, lines))
    draft.notes.append("Read the first number as the capacity, and the second as the item count.")
    return draft


def _lines(text: str, start: int = 0, line: int = 1) -> Iterator[_Line]:
    for match in _FILLED_LINE.finditer(text, start):
        line += text.count("\n", start, match.start())
        start = match.end()
        yield line, match[0].rstrip()


def _titled(draft: Draft, title: str) -> Draft:
    draft.arguments["title"] = title
    return draft


def _parse_count_and_capacity(lines: Iterator[_Line]) -> Draft:
    """Pisinger and Ortega: `n capacity`, `profit weight` lines, and perhaps a line of choices."""
    line, content = next(lines)
    count, capacity = content.split()
    draft = _read_items(lines, (line, count), "profit weight")
    draft.arguments["budget"] = _capacity((line, capacity))
    items, extra = len(draft.arguments["memory"]), next(lines, None)
    choices = extra[1].split(maxsplit=items) if extra else []
    if extra and len(choices) == items and set(choices) <= {"0", "1"}:
        draft.notes.append(f"Left out the published plan on line {extra[0]}.")
        extra = next(lines, None)
    _check_end(extra)
    return draft


def _parse_capacity_second(lines: Iterator[_Line]) -> Draft:
    """kplib: `n`, `capacity`, then `profit weight` lines."""
    count, capacity = next(lines), next(lines, None)
    budget = _capacity(capacity)
    draft = _read_items(lines, count, "profit weight")
    draft.arguments["budget"] = budget
    _check_end(next(lines, None))
    return draft


def _parse_capacity_last(lines: Iterator[_Line]) -> Draft:
    """Jooken, Leyman and De Causmaecker: `n`, `index profit weight` lines, then `capacity`."""
    draft = _read_items(lines, next(lines), "index profit weight")
    capacity = next(lines, None)
    if capacity and len(capacity[1].split(maxsplit=1)) > 1:
        _check_end(capacity)
    draft.arguments["budget"] = _capacity(capacity)
    _check_end(next(lines, None))
    return draft


def _find_named(text: str) -> list[Entry]:
    """Pisinger's CSV: many instances, each of which starts with a name and then an `n` line."""
    instances, position, line = [], 0, 1
    for match in re.finditer(r"^[^\S\n]*+(\S[^\n]*+)\n\s*+n\s", text, re.MULTILINE):
        line += text.count("\n", position, match.start())
        position = match.start()
        name = match[1].strip().rstrip(",")
        instances.append(Entry(name, partial(_parse_named, text, position, line, name)))
        if len(instances) > _MAX_INSTANCES:
            raise InvalidProblem(f"The file has over {_MAX_INSTANCES:,} instances: split it.")
    return instances


def _parse_named(text: str, position: int, line: int, name: str) -> Draft:
    settings: dict[str, _Line] = {}
    for number, content in islice(_lines(text, position, line), 1, 5):
        if not (match := _SETTING.fullmatch(content)) or match[1] in settings:
            break
        settings[match[1]] = number, match[2]
    if "n" not in settings or "c" not in settings:
        raise InvalidProblem(
            f"Line {line}: {name[:60]!r} needs an `n` and a `c` line: add them, or {_CUT_SHORT}."
        )
    lines = islice(_lines(text, position, line), 1 + len(settings), None)
    draft = _read_items(lines, settings["n"], "index,profit,weight,chosen")
    draft.arguments["budget"] = budget = _capacity(settings["c"])
    if "z" in settings:
        draft.arguments["about"] = {"published optimum": f"{settings['z'][1]} at budget {budget}"}
    if (end := next(lines, None)) and not end[1].startswith("--"):
        _check_end(end)
    return _titled(draft, name)


def _read_items(lines: Iterator[_Line], count: _Line, layout: str) -> Draft:
    if not re.fullmatch("[0-9]{1,18}", count[1]):
        raise InvalidProblem(
            f"Line {count[0]}: {count[1][:40]!r} is not a count of items: give a whole number, "
            "or add a header such as `memory runtime` if this is a table."
        )
    items = int(count[1])
    check_items(items)
    separator = "," if "," in layout else None
    fields = layout.split(separator)
    profit, weight = fields.index("profit"), fields.index("weight")
    profits, weights, places = [], [], array("q")
    for line, content in islice(lines, items):
        cells = content.split(separator, len(fields))
        if len(cells) != len(fields):
            raise InvalidProblem(
                f"Line {line}: expected `{layout}` for item {len(places) + 1:,} of {items:,}, "
                f"but found {content[:40]!r}: fix the line or the count, or {_CUT_SHORT}."
            )
        profits.append(cells[profit])
        weights.append(cells[weight])
        places.append(line)
    if len(places) < items:
        raise InvalidProblem(
            f"Line {count[0]} promises {items:,} items, but the file ends after {len(places):,}: "
            f"fix the count, {_CUT_SHORT}, or add a header such as `memory runtime` if this "
            "is a table."
        )
    return parse_columns(
        Column(weights, places, f"{weight + 1} (weight)"),
        Column(profits, places, f"{profit + 1} (profit)"),
    )


def _capacity(capacity: _Line | None) -> int | float:
    if capacity is None:
        raise InvalidProblem(f"The file ends before its capacity: add it, or {_CUT_SHORT}.")
    return parse_size(capacity[1], f"Line {capacity[0]}: the capacity")


def _check_end(extra: _Line | None) -> None:
    if extra:
        raise InvalidProblem(
            f"Line {extra[0]}: {extra[1][:40]!r} comes after the last item that the count allows: "
            "fix the count, or add a header such as `memory runtime` if this is a table."
        )
