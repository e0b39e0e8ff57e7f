"""Source text that defines a user's function again, with the imports and helpers that it uses."""

import ast
import inspect
import keyword
import re
import site
import sys
import sysconfig
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]),
)
_LONGEST_CONSTANT = 200


def is_library(module: str | None) -> bool:
    """Whether a module is installed, and so is not the user's own work in progress."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or any(map(Path(file).is_relative_to, _LIBRARIES))


def variable_for(solver: str) -> str:
    """Such as "greedy_yours" for "greedy (yours)"."""
    name = "_".join(re.findall(r"\w+", solver))
    is_free = name.isidentifier() and not keyword.iskeyword(name)
    return name if is_free and name not in ("knaplab", "problem") else f"solver_{name}"


def definition(function: object, solver: str) -> str:
    """Code that binds `variable_for` the solver. What cannot be listed is marked to fill in."""
    name, parts = variable_for(solver), dict[str, str]()
    _add(name, function, parts)
    text = "\n".join(parts.values()).strip()
    if getattr(inspect.unwrap(function), "__closure__", None):  # type: ignore[arg-type]
        # Its variables must not become globals, which another closure's would replace.
        body = textwrap.indent(f"{text}\n\nreturn {name}", "    ")
        return f"def make_{name}():\n{body}\n\n{name} = make_{name}()"
    return text


def _add(name: str, value: Any, parts: dict[str, str]) -> None:
    if name in parts:
        return
    parts[name] = ""  # A function may refer to itself.
    own, home = getattr(value, "__name__", ""), getattr(value, "__module__", None)
    alias = "" if own == name else f" as {name}"
    if inspect.ismodule(value):
        text = f"import {own}{alias}"
    elif home and is_library(home) and getattr(sys.modules[home], own, None) is value:
        text = f"from {home} import {own}{alias}"
    elif _is_constant(value):
        text = f"{name} = {value!r}"
    elif found := _source(value):
        source, tree = found
        for used, content in _names_used(inspect.unwrap(value), tree).items():
            if content is not value:
                _add(used, content, parts)
        text = f"\n{source}" + (f"\n{name} = {own}" if alias else "")
        if isinstance(tree, ast.Lambda):
            text = f"{name} = {source}"
    else:
        text = f"{name} = ...  # Fill this in: a {type(value).__name__} that could not be listed."
    del parts[name]  # It must come after what it uses.
    parts[name] = text


def _is_constant(value: object) -> bool:
    with suppress(Exception):
        return len(repr(value)) <= _LONGEST_CONSTANT and bool(
            ast.literal_eval(repr(value)) == value
        )
    return False


def _source(value: Any) -> tuple[str, ast.FunctionDef | ast.Lambda] | None:
    """A function's own text, if there is one and it means the same wherever it stands."""
    with suppress(OSError, TypeError, SyntaxError, ValueError):
        function = inspect.unwrap(value)
        source = textwrap.dedent(inspect.getsource(function))
        if not inspect.isfunction(function):
            return None
        if function.__name__ == "<lambda>":
            tree = _lambda_tree(function)
            return (ast.unparse(tree), tree) if _has_plain_defaults(tree) else None
        (statement,) = ast.parse(source).body
        if isinstance(statement, ast.FunctionDef) and _has_plain_defaults(statement):
            # Such as njit(f): the text of f alone would be another solver.
            is_whole = function is value or statement.decorator_list
            return (source, statement) if is_whole else None
    return None


def _lambda_tree(function: Any) -> ast.Lambda:
    """A line may have several lambdas. This one's body ends where its instructions do."""
    places = (each for each in function.__code__.co_positions() if None not in each)
    end = max((line, column) for _, line, _, column in places)
    nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    (tree,) = (
        node
        for node in nodes
        if isinstance(node, ast.Lambda) and (node.body.end_lineno, node.body.end_col_offset) == end
    )
    return tree


def _has_plain_defaults(tree: ast.FunctionDef | ast.Lambda) -> bool:
    """A default such as ``k=k`` came from a variable that may have changed since."""
    defaults = filter(None, [*tree.args.defaults, *tree.args.kw_defaults])
    return not any(isinstance(node, ast.Name) for each in defaults for node in ast.walk(each))


def _names_used(function: Any, tree: ast.AST) -> dict[str, Any]:
    code, known = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell may be empty.
            known[name] = cell.cell_contents
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.id: known[node.id] for node in names if node.id in known and node.id not in local}
