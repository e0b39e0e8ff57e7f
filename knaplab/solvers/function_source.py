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
from functools import partial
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


def definition(function: Any, solver: str) -> str:
    """Code that binds `variable_for` the solver. What cannot be listed is marked to fill in."""
    name, parts = variable_for(solver), dict[str, str]()
    inner, result = function.func if isinstance(function, partial) else function, ""
    own = getattr(inner, "__name__", "")
    own = own if own.isidentifier() else name
    _add(own, inner, parts)
    if isinstance(function, partial):
        given = {
            **{f"argument_{n}": each for n, each in enumerate(function.args)},
            **function.keywords,
        }
        for key, value in given.items():
            _add(f"given_{key}", value, parts)
        listed = (f"{key}=" * (key in function.keywords) + f"given_{key}" for key in given)
        parts["partial"], result = (
            "from functools import partial",
            f"partial({own}, {', '.join(listed)})",
        )
    text = "\n".join(parts.values()).strip()
    if own == name and not result and not getattr(inspect.unwrap(inner), "__closure__", None):
        return text
    # Its names must not become globals, which those of another solver would replace.
    body = textwrap.indent(f"{text}\n\nreturn {result or own}", "    ")
    return f"def make_{name}():\n{body}\n\n{name} = make_{name}()"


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
            _fill_defaults(tree, function)
            return ast.unparse(tree), tree
        (statement,) = ast.parse(source).body
        if isinstance(statement, ast.FunctionDef):
            source = (
                f"{ast.unparse(statement)}\n" if _fill_defaults(statement, function) else source
            )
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


def _fill_defaults(tree: ast.FunctionDef | ast.Lambda, function: Any) -> bool:
    """A default such as ``k=k`` came from a variable that may have changed, so write its value."""
    arguments = tree.args
    nodes = [
        n for each in [*arguments.defaults, *arguments.kw_defaults] if each for n in ast.walk(each)
    ]
    if not any(isinstance(node, ast.Name) for node in nodes):
        return False

    def literal(value: object) -> ast.expr:
        if not _is_constant(value):
            raise ValueError("a default is not a constant")
        return ast.parse(repr(value), mode="eval").body

    by_name = function.__kwdefaults__ or {}
    arguments.defaults = list(map(literal, function.__defaults__ or ()))
    arguments.kw_defaults = [
        literal(by_name[a.arg]) if a.arg in by_name else None for a in arguments.kwonlyargs
    ]
    return True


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
