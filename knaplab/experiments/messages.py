"""A solver function on its way into a worker.

What a measuring process and its worker tell each other. Progress travels as a bare float.
"""

import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.experiments.run import Outcome
from knaplab.problem import Problem, Status
from knaplab.solvers import functions
from knaplab.solvers.function_source import is_library
from knaplab.solvers.registry import SolverInfo
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.integers import Mask

_CACHED = type(functools.cache(len))


class Parcel(NamedTuple):
    """A pickled function, and where to find the modules that it imports."""

    pickled: bytes
    in_torch_form: bool
    search_path: list[str]

    def opened(self) -> Callable[..., Any]:
        sys.path[:] = self.search_path
        return functions.loaded(pickle.loads(self.pickled))


def packed(info: SolverInfo) -> Parcel:
    """The user's own module travels as it is in memory, since its file may have changed."""
    import cloudpickle

    inner = getattr(info.function, "func", info.function)  # What a functools.partial calls.
    home = getattr(inner, "__module__", None)
    if home in sys.modules and not is_library(home):
        cloudpickle.register_pickle_by_value(sys.modules[home])
        try:
            with suppress(Exception):  # Such as a ctypes library: the worker can still import it.
                return _parcel(info)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[home])
    try:
        return _parcel(info)
    except Exception as error:
        raise InvalidProblem(
            f"{info.name} cannot be sent to a worker process ({error}). Create that object inside "
            "the function, or define the function in a file that can be imported."
        ) from None


def _parcel(info: SolverInfo) -> Parcel:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, CodeType):  # cloudpickle drops the file, which tracebacks need.
                return marshal.loads, (marshal.dumps(thing),)
            # A cached function pickles as its name, which means nothing in the worker.
            if isinstance(thing, _CACHED) and not is_library(thing.__module__):
                return _cached, (thing.__wrapped__, thing.cache_parameters())
            return super().reducer_override(thing)

    stream = io.BytesIO()
    Pickler(stream).dump(info.function)
    return Parcel(stream.getvalue(), info.in_torch_form, list(sys.path))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(parameters["maxsize"], parameters["typed"])(function)


Frame = tuple[str, int, str]  # A file, a line and a function.

TICK_SECONDS = 0.02


class Job(NamedTuple):
    """``parcel`` holds a solver that is not ours. Its stack goes to ``stack_file`` if it stops."""

    problem: Problem
    solver: str
    control: Control
    hard_cap: int | None
    parcel: Parcel | None = None
    stack_file: str = ""
    is_warm_up: bool = False
    keeps_state: bool = False  # Go on with the function as the last such job left it.


class Tick(NamedTuple):
    """A warm-up goes on. Importing and compiling count as loading."""

    is_loading: bool


class Compiling(NamedTuple):
    """One of our kernels was not on the disk."""


class Started(NamedTuple):
    clock: float
    baseline: int


class Finished(NamedTuple):
    """``proof`` is a plan's status, bound and reason. A function gives none."""

    outcome: Outcome
    seconds: float
    peak_bytes: int
    plan: Mask | None = None
    proof: tuple[Status, int | float, str] | None = None
    message: str = ""
    stack: tuple[Frame, ...] = ()
