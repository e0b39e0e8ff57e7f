"""A model's formulas: those that ship with knaplab, and those that a worker traces."""

import bisect
import importlib.util
import json
import re
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any

from knaplab.errors import INSTALL_TORCH, InvalidProblem, OutOfMemory
from knaplab.formats.envelope import parse_json
from knaplab.formats.text import decode
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.record import Record
from knaplab.peak.fit.formulas import Formula, Shape
from knaplab.peak.fit.question import Question, Variant
from knaplab.solvers.support.child import Child
from knaplab.units import format_size

FOLDER = Path(__file__).with_name("records")
TRACE_SECONDS, TRACE_BYTES = 300, 4 * 10**9
_MOST_CONFIG_BYTES = 4 * 2**20
_HUB_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class Stopped(Exception):
    """The caller ended a trace."""


@dataclass(frozen=True, eq=False)
class Model:
    """A Hugging Face configuration, and what is known of its training step.

    Attributes
    ----------
    name, architecture
        Its name on the Hub or its file's, and its class in transformers.
    most_tokens
        The longest sequence that it takes, or 0 for a model of images.
    breaks
        The lengths from which it runs other operators, as for a sliding window.
    only_tokens
        For a model whose sizes follow no formula in the tokens, the one length that was traced.
    """

    title: str
    name: str
    architecture: str
    config: dict[str, Any]
    most_tokens: int
    breaks: tuple[int, ...] = ()
    only_tokens: int = 0
    formulas: dict[str, Formula] = field(default_factory=dict, repr=False)
    archive: Path | None = field(default=None, repr=False)

    def key(self, variant: Variant, batch: int, tokens: int) -> str:
        """A batch of one has operators of its own: more of its reshapes are views."""
        return f"{variant} {'one' if batch == 1 else 'many'} {bisect.bisect(self.breaks, tokens)}"

    def knows(self, question: Question) -> bool:
        """Whether it can answer without a new trace."""
        if self.only_tokens not in (0, question.tokens):
            return False
        is_bundled = self.archive is not None and question.kernels == "cuda"
        return (
            is_bundled
            or self.key(question.variant, question.batch, question.tokens) in self.formulas
        )

    def record(self, question: Question) -> Record:
        if 0 < self.most_tokens < question.tokens:
            raise InvalidProblem(
                f"{self.title} takes at most {self.most_tokens:,} tokens, not {question.tokens:,}."
            )
        if not self.knows(question):
            raise InvalidProblem(f"{self.title} has not been traced for these settings yet.")
        key = self.key(question.variant, question.batch, question.tokens)
        if key not in self.formulas and self.archive:
            self.formulas[key] = Formula.from_bytes(zipfile.Path(self.archive, key).read_bytes())
        shape = Shape(question.batch, question.tokens, question.lora)
        return self.formulas[key].at(shape, self.title)

    def write(self, path: Path) -> None:
        about = {k: v for k, v in vars(self).items() if k not in ("formulas", "archive")}
        members = {key: formula.to_bytes() for key, formula in self.formulas.items()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in {"model": json.dumps(about).encode(), **members}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_LZMA)


def model_names() -> tuple[str, ...]:
    """Return the names that `bundled_model` takes."""
    return tuple(sorted(name for name, entry in MODELS.items() if entry.hub_name))


@cache
def bundled_model(name: str) -> Model:
    """Return one of `model_names`. It answers for a GPU without torch."""
    if name not in model_names():
        raise InvalidProblem(
            f"No model {name!r:.60} is bundled: choose from {', '.join(model_names())}."
        )
    archive = FOLDER / f"{name}.zip"
    return Model(**json.loads(zipfile.Path(archive, "model").read_bytes()), archive=archive)


def configured(name: str, data: bytes) -> Model:
    """A model that has not been traced yet, from the bytes of its ``config.json``."""
    if len(data) > _MOST_CONFIG_BYTES:
        raise InvalidProblem(f"{name} is {format_size(len(data))}, too large for a config.json.")
    config = parse_json(decode(data)[0])
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        raise InvalidProblem(f'{name} has no "model_type": give a Hugging Face config.json.')
    return Model(name, name, "", config, most_tokens=0)


def named(name: str) -> Model:
    """A model that has not been fetched yet, from its name on the Hugging Face Hub."""
    if not _HUB_NAME.fullmatch(name) or ".." in name:
        raise InvalidProblem(
            f"{name!r:.80} is no Hugging Face name: give one such as 'Qwen/Qwen3-4B'."
        )
    return Model(name, name, "", {}, most_tokens=0)


def traced_model(
    model: Model | str,
    question: Question,
    *,
    progress: Callable[[float], object] = lambda _: None,
    cancel: Event | None = None,
) -> Model:
    """Return a model that can answer a question, tracing it in a worker process if it must.

    Only a configuration is ever fetched, and no code from the Hub runs.

    Parameters
    ----------
    model
        A `Model`, a bundled name, the path of a ``config.json`` or its folder, or a Hub name.
    """
    if isinstance(model, str):
        model = _found(model)
    if model.knows(question):
        return model
    needed = ["torch", "transformers", *(["peft"] if question.lora else [])]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise ImportError(f"Tracing {model.title} needs {' and '.join(missing)}: {INSTALL_TORCH}")
    worker, deadline = Child("knaplab.pytorch.fitting"), time.monotonic() + TRACE_SECONDS
    try:
        worker.send((replace(model, formulas={}), question))
        while not isinstance(reply := worker.receive(0.05), Model):
            _check(reply, worker, deadline, cancel)
            if reply is not None:
                progress(reply)
    finally:
        worker.close()
    known = model.formulas if reply.only_tokens == model.only_tokens else {}
    return replace(reply, formulas=known | reply.formulas)


def _found(name: str) -> Model:
    if name in model_names():
        return bundled_model(name)
    path = Path(name).expanduser()
    if path.is_dir() or path.is_file() or path.suffix == ".json":
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            return configured(path.name or name, file.read(_MOST_CONFIG_BYTES + 1))
    return named(name)


def _check(reply: object, worker: Child, deadline: float, cancel: Event | None) -> None:
    if cancel and cancel.is_set():
        raise Stopped
    if isinstance(reply, InvalidProblem):
        raise reply
    if isinstance(reply, MemoryError) or worker.resident_bytes() > TRACE_BYTES:
        raise OutOfMemory(
            f"Tracing took more than {format_size(TRACE_BYTES)}: check the configuration's sizes."
        )
    if isinstance(reply, Exception):
        raise InvalidProblem(f"The model could not be traced: {str(reply)[:400]}")
    if time.monotonic() > deadline:
        raise InvalidProblem(
            f"Tracing took more than {TRACE_SECONDS} s: check the configuration's sizes."
        )
