"""What `lint-imports` cannot see: modules that are named in strings, and the tests' imports."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
# A whole string such as "knaplab.ui:RacePanel", or an import in a script's text. The snippets that
# are shown to users, and never run here, import only top-level modules such as "knaplab.pytorch".
NAMED = re.compile(r"\A(knaplab(?:\.\w+)+)[.:]?\w*\Z|\b(?:from|import) (knaplab(?:\.\w+){2,})")


def is_exported(name):
    """Whether it is in a package's `__all__`, as a function that a message names would be."""
    *package, last = name.split(".")
    return f'"{last}"' in ROOT.joinpath(*package, "__init__.py").read_text()


def test_modules_named_in_strings_exist_and_obey_the_contracts():
    graph = grimp.build_graph("knaplab", cache_dir=None)
    for path in (ROOT / "knaplab").rglob("*.py"):
        importer = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                for name in map("".join, NAMED.findall(node.value)):
                    if name in graph.modules:
                        graph.add_import(importer=importer, imported=name)
                    else:
                        assert is_exported(name), f"{importer} names {name}"
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for contract in settings["tool"]["importlinter"]["contracts"]:
        layers = [
            grimp.Layer(*re.split(" [|:] ", layer), independent=":" not in layer)
            for layer in contract["layers"]
        ]
        assert not graph.find_illegal_dependencies_for_layers(layers, {"knaplab"})


def test_only_the_tests_of_bench_import_it():
    uses = re.compile(r"^\s*(from|import) knaplab(\.| import )bench\b", re.MULTILINE)
    users = [path for path in (ROOT / "tests").rglob("*.py") if uses.search(path.read_text())]
    assert {path.parent.name for path in users} <= {"bench"}


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        imports = (
            node for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.ImportFrom
        )
        assert not [node.module for node in imports if ".test_" in node.module], path


def test_files_outside_the_tabs_and_all_classes_have_names_of_their_own():
    files = list((ROOT / "knaplab").rglob("*.py"))
    shared = [
        path for path in files if path.parents[1].name != "ui" or path.parent.name == "shared"
    ]
    names = [path.name for path in shared if path.name != "__init__.py"]
    names += re.findall(r"^class _?(\w+)", "".join(path.read_text() for path in files), re.M)
    assert [name for name, count in Counter(names).items() if count > 1] == []
