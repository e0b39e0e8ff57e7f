"""JupyterLab, on copies of the notebooks that the user may edit.

Where the notebooks are.
"""

import shutil
import sys
from pathlib import Path

from knaplab.solvers.support.child import in_background
from knaplab.ui.warming import compile_all

_PACKAGE = Path(__file__).resolve().parents[1]


def folder() -> Path:
    """Inside the package when it was installed from a wheel, and beside it in a checkout."""
    packaged = _PACKAGE / "notebooks"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "notebooks"


def copy_to(target: Path) -> list[str]:
    """Add the notebooks that ``target`` lacks. Return those left alone that differ from ours."""
    target.mkdir(parents=True, exist_ok=True)
    edited = []
    for source in sorted([*folder().glob("*.ipynb"), folder() / "README.md"]):
        copy = target / source.name
        if not copy.exists():
            shutil.copyfile(source, copy)
        elif copy.read_bytes() != source.read_bytes():
            edited.append(source.name)
    return edited


def open_lab(target: Path | None, host: str, port: int | None, open_browser: bool) -> None:
    """Run JupyterLab, which always asks for its token, on a folder that the user may edit."""
    from jupyterlab.labapp import LabApp

    target = target or Path("knaplab-notebooks")
    if edited := copy_to(target):
        print(f"Keeping your own {', '.join(edited)} in {target}.", file=sys.stderr)
    arguments = [
        f"--ServerApp.root_dir={target.resolve()}",
        f"--ServerApp.ip={host}",
        "--ServerApp.allow_root=True",  # Containers often have no other user.
        "--LabApp.default_url=/lab/tree/01_race.ipynb",
    ]
    arguments += [] if port is None else [f"--ServerApp.port={port}", "--ServerApp.port_retries=0"]
    with in_background(compile_all):
        LabApp.launch_instance(arguments + ([] if open_browser else ["--no-browser"]))
