"""A plan as one file of plain PyTorch: its data and ``apply``, then the runtime's own source."""

import ast
import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knaplab.peak.checkpoints.choices import Splits

_FOLDER = Path(__file__).parents[2] / "pytorch" / "runtime"
# Each module needs only those before it.
_MODULES = ["patch", "attributes", "snapshot", "block_inputs", "sketches", "verifier"]
_MODULES += ["selective", "recompute"]
_FOR_SPLITS = ("pieces", "chunked_loss", "logits")
_WIDTH = 100

_APPLY = """\
# Blocks to checkpoint, the "module:operator" results that each saves, and the tensors it writes.
PLAN = {plan}
{split_lists}

def apply(model: nn.Module, verify_every: int | None = None) -> None:
    \"""Checkpoint the plan's blocks, in place. Call it once, before wrapping the model.\"""
    lock, every = ModelLock(), VERIFY_EVERY if verify_every is None else verify_every
{split_loops}\
    for paths, saved, buffers in PLAN:
        for path in paths:
            Patch(model.get_submodule(path), Checkpoint(path, saved, buffers, lock, every))
    skip_caches(model)
"""
_SPLIT_LISTS = """\
# The head, and the rows in each chunk of the loss.
CHUNKS = {chunks}
# Blocks, the parts of each that run in tiles, and how many tiles.
TILES = {tiles}
"""
# These come before the checkpoints, which must wrap the tiles.
_SPLIT_LOOPS = """\
    for path, size in CHUNKS:
        chunks = InChunks(model, path, size, lock, every, warnings.warn, lambda *_: None)
        Patch(model.get_submodule(path), chunks)
    for paths, parts, count in TILES:
        for path in paths:
            tiles = InTiles(path, parts, count, lock, every, warnings.warn)
            Patch(model.get_submodule(path), tiles)
"""

Names = tuple[str, ...]


def source_of(
    heading: str, groups: Mapping[tuple[Names, Names], Sequence[str]], splits: Splits
) -> str:
    """Return the file. ``groups`` has the paths of the blocks, by what they save and write."""
    imports: list[ast.Import | ast.ImportFrom] = []
    modules, lists, loops = [*_MODULES], "", ""
    if any(splits):
        tiled: defaultdict[tuple[Names, int], list[str]] = defaultdict(list)
        for tiles in splits.tiles:
            tiled[tiles.parts, tiles.pieces].append(tiles.block)
        lists = _SPLIT_LISTS.format(
            chunks=[splits.chunks[:2]] if splits.chunks else [], tiles=_list_source(tiled)
        )
        modules, loops = [*_MODULES, *_FOR_SPLITS], _SPLIT_LOOPS
        imports.append(ast.Import([ast.alias("warnings")]))
    sections = [_APPLY.format(plan=_list_source(groups), split_lists=lists, split_loops=loops)]
    for name in modules:
        text = (_FOLDER / f"{name}.py").read_text("utf-8")
        tree = ast.parse(text)
        imports += [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        about = textwrap.indent(ast.get_docstring(tree) or "", "# ", lambda _: True)
        body = "\n".join(text.splitlines()[imports[-1].end_lineno :]).strip()
        sections.append(f"# {'-' * (_WIDTH - 2)}\n{about}\n\n{body}\n".replace("# \n", "#\n"))
    return f'"""{heading}"""\n\n{_merged(imports)}\n\n' + "\n\n".join(sections)


def _list_source(groups: Mapping[Any, Sequence[str]]) -> str:
    """Source for a list with a tuple for each group: its paths, then the parts of its key."""
    rows = (
        f"    (\n{''.join(map(_listed, (paths, *key)))}    ),\n" for key, paths in groups.items()
    )
    return f"[\n{''.join(rows)}]" if groups else "[]"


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
