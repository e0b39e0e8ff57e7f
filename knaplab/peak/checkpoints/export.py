"""A plan as one file of plain PyTorch. It is made of the modules that `kt.apply` runs."""

import ast
import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from knaplab.peak.checkpoints.choices import Splits

_FOLDER = Path(__file__).parents[2] / "pytorch" / "runtime"
# The plan comes first, for its reader. Each of the other modules needs only those before it.
_MODULES = ("program", "patch", "snapshot", "block_inputs", "recompute")
_FOR_SPLITS = ("pieces", "chunked_loss", "logits")
_WIDTH = 100

Names = tuple[str, ...]


def source_of(
    heading: str, groups: Mapping[tuple[Names, Names], Sequence[str]], splits: Splits
) -> str:
    """``groups`` holds the paths of the blocks that save and write the same."""
    tiled: defaultdict[tuple[Names, int], list[str]] = defaultdict(list)
    for tiles in splits.tiles:
        tiled[tiles.parts, tiles.pieces].append(tiles.block)
    lists: dict[str, Sequence[tuple[object, ...]]] = {
        "PLAN": [(paths, *rest) for rest, paths in groups.items()],
        "CHUNKS": [splits.chunks[:2]] if splits.chunks else [],
        "TILES": [(paths, *rest) for rest, paths in tiled.items()],
    }
    program, *others = _MODULES
    names = [program, "split_program", *others, *_FOR_SPLITS] if any(splits) else _MODULES
    imports: list[ast.Import | ast.ImportFrom] = []
    sections = []
    for name in names:
        text = (_FOLDER / f"{name}.py").read_text("utf-8")
        tree = ast.parse(text)
        imports += [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        about = textwrap.indent(ast.get_docstring(tree) or "", "# ", lambda _: True)
        lines = text.splitlines()[imports[-1].end_lineno :]
        body = "\n".join(_filled(line, lists) for line in lines).strip()
        sections.append(f"# {'-' * (_WIDTH - 2)}\n{about}\n\n{body}\n".replace("# \n", "#\n"))
    if any(splits):  # Before the checkpoints, which must wrap the tiles.
        sections[0] = sections[0].replace("    for ", "    split(model, turns, every)\n    for ", 1)
    return f'"""{heading}"""\n\n{_merged(imports)}\n\n' + "\n\n".join(sections)


def _filled(line: str, lists: Mapping[str, Sequence[tuple[object, ...]]]) -> str:
    """A line of source, with the plan's entries if it defines one of its lists."""
    if not (rows := lists.get(line.partition(":")[0])):
        return line
    entries = "".join(f"    (\n{''.join(map(_listed, row))}    ),\n" for row in rows)
    return f"{line.removesuffix(']')}\n{entries}]"


def _merged(imports: list[ast.Import | ast.ImportFrom]) -> str:
    """Each import once, the standard library's first. Our own modules are in the file itself."""
    names: defaultdict[str, set[str]] = defaultdict(set)
    lines = set()
    for node in imports:
        if isinstance(node, ast.Import):
            lines.add(ast.unparse(node))
        elif not str(node.module).startswith("knaplab"):
            names[str(node.module)].update(map(ast.unparse, node.names))
    lines |= {f"from {module} import {', '.join(sorted(own))}" for module, own in names.items()}
    ordered = sorted(lines, key=lambda line: (line.startswith("from"), line))
    standard = [line for line in ordered if _package(line) in sys.stdlib_module_names]
    return "\n".join([*standard, "", *(line for line in ordered if line not in standard)])


def _package(line: str) -> str:
    return line.split()[1].partition(".")[0]


def _listed(names: object) -> str:
    """A value as source. A list of strings is wrapped between the strings."""
    if not isinstance(names, list | tuple):
        return f"        {names!r},\n"
    lines = ["        ["]
    for name in map(repr, names):
        if len(lines[-1]) + len(name) > _WIDTH - 4:
            lines.append("         ")
        lines[-1] += f"{name}, "
    return "\n".join(line.rstrip() for line in lines).rstrip(",") + "],\n"
