"""The errors and the warning that callers may catch, and the error for a missing package."""

import importlib.util
import re
from importlib import metadata

# The oldest releases that have been run. pyproject.toml's extras have the same.
TORCH, TORCH_TO_COMPILE = "torch>=2.11", "torch>=2.13"
TRANSFORMERS, ACCELERATE, TRL = "transformers>=5.23", "accelerate>=1.12", "trl>=1.20"
PEFT, BITSANDBYTES = "peft>=0.19", "bitsandbytes>=0.49"

_MAKE = "run `make torch` in a clone of knaplab, or: "
INSTALL_TORCH = f'{_MAKE}pip install "{TORCH}"'


def require(feature: str, *requirements: str) -> None:
    """Raise one ImportError for all that is missing or too old, with the command to mend it."""
    lacking = {each: found for each in requirements if (found := shortfall(each))}
    if not lacking:
        return
    *others, last = lacking.values()
    listed = f"{', '.join(others)} and {last}" if others else last
    # make would keep a torch that is too old only for the compiler.
    make = "" if TORCH_TO_COMPILE in lacking and importlib.util.find_spec("torch") else _MAKE
    command = " ".join(f'"{each}"' for each in lacking)
    raise ImportError(f"{feature} needs {listed}: {make}pip install {command}")


def shortfall(requirement: str) -> str:
    """Word what is lacking of a requirement such as `TORCH`, or return "". Nothing is imported."""
    name, oldest = requirement.split(">=")
    if not importlib.util.find_spec(name):
        return name
    try:
        installed = metadata.version(name)
    except metadata.PackageNotFoundError:  # A checkout on the path.
        return ""
    is_old = _release(installed) < _release(oldest)
    return f"{name} {oldest} or later (you have {installed})" if is_old else ""


def _release(version: str) -> list[int]:
    """The first two numbers, so that a container's 2.11.0a0 counts as 2.11."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


class InvalidProblem(ValueError):
    """Input that cannot be used. The message names the field, item or line, and how to fix it."""


class InvalidPlan(ValueError):
    """A solver function gave no plan, or one that is over budget. The message says which."""


class OutOfMemory(MemoryError):
    """Work that cannot fit. The message says what is needed and what would fit."""


class PlanWarning(UserWarning):
    """A plan was changed, is not proved the best, or may not keep its limit."""
