"""A solver function on its way into a worker."""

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
from knaplab.solvers.functions import calling
from knaplab.solvers.functions.listing import is_library
from knaplab.solvers.table import SolverInfo

_CACHED = type(functools.cache(len))


class Parcel(NamedTuple):
    """A pickled function, and where to find the modules that it imports."""

    pickled: bytes
    in_torch_form: bool
    search_path: list[str]

    def opened(self) -> Callable[..., Any]:
        sys.path[:] = self.search_path
        return calling.loaded(pickle.loads(self.pickled))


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
