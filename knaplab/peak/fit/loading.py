"""From a name or a path to a `Model` that can answer a question.

Downloading a ``config.json`` and tracing a model each happen in a child process, under limits.
This is the one module of `knaplab.peak` that imports `knaplab.pytorch`, and only in that child.
"""

import difflib
import logging
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

from knaplab.errors import (
    BITSANDBYTES,
    PEFT,
    TORCH,
    TRANSFORMERS,
    InvalidProblem,
    OutOfMemory,
    require,
)
from knaplab.peak.catalogue import MODELS
from knaplab.peak.fit.configuration import MOST_BYTES
from knaplab.peak.fit.models import Model, bundled_model, configured, model_names
from knaplab.peak.fit.question import Question
from knaplab.progress import report
from knaplab.solvers.support import child
from knaplab.units import format_size

TRACE_SECONDS, TRACE_BYTES = 300, 4 * 10**9
_HUB_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+(?:/[^/?#]+)??)"
    r"(?:/(?:tree|blob|resolve|raw|discussions)\b.*)?/?(?:[?#].*)?"
)
_STATUSES = {
    403: "was refused by the Hub (403): check that HF_TOKEN may read it, and any proxy",
    429: "could not be fetched, as the Hub is limiting requests (429): wait, or set HF_TOKEN",
}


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
    model = fetched(_by_path_or_name(model) if isinstance(model, str) else model, cancel)
    if model.knows(question):
        return model
    if model.architecture:
        model.check(replace(question, tokens=min(question.tokens, model.most_tokens or 2**20)))
    needed = [TORCH, TRANSFORMERS, *[PEFT] * (question.lora > 0)]
    needed += [BITSANDBYTES] * (model.quantization(question) is not None)
    require(
        f"No bundled template covers {model.title} with these settings, and tracing it", *needed
    )
    job = replace(model, traced={}), question
    reply: Model = _in_child(
        _trace, job, cancel, lambda done, _: report() if done is None else progress(done)
    )
    known = model.traced if reply.only_tokens == model.only_tokens else {}
    return replace(reply, traced=known | reply.traced)


def _by_path_or_name(name: str) -> Model:
    path = Path(name).expanduser()
    is_json = path.suffix == ".json" and not _HUB_ADDRESS.fullmatch(name)
    if name not in model_names() and (path.is_dir() or path.is_file() or is_json):
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            return configured(path.name or name, file.read(MOST_BYTES + 1))
    return named(name)


def named(name: str) -> Model:
    """A bundled model by either of its names, or else one that has not been fetched yet."""
    if address := _HUB_ADDRESS.fullmatch(name):
        name = address[1]
    for own in model_names():
        if name.lower() in (own, MODELS[own].hub_name.lower()):
            return bundled_model(own)
    if not _HUB_NAME.fullmatch(name) or ".." in name:
        raise InvalidProblem(
            f"{name!r:.80} is no Hugging Face name: give one such as 'Qwen/Qwen3-4B'.{_near(name)}"
        )
    return Model(name, name)


def _near(name: str) -> str:
    near = difflib.get_close_matches(name.lower(), model_names(), 4, 0.5)
    return f" The nearest bundled names are {', '.join(near)}." if near else ""


def fetched(model: Model, cancel: Event | None = None) -> Model:
    """The model with its configuration, downloaded if it has none yet."""
    if model.config:
        return model
    try:
        return configured(model.name, _in_child(_download_config, model.name, cancel))
    except InvalidProblem as error:
        raise InvalidProblem(f"{error}{_near(model.name) * ('/' not in model.name)}") from None


def _in_child(
    handler: child.Handler,
    job: object,
    cancel: Event | None,
    watch: child.Watcher = lambda *_: report(),
) -> Any:
    limits = child.ChildLimits(time.monotonic() + TRACE_SECONDS, TRACE_BYTES, cancel)
    advice = "check the configuration's sizes"
    try:
        with closing(child.Child(handler)) as process:
            process.send(job)
            answer = process.wait(limits, watch)
    except child.Stopped:
        raise
    except child.OverCap:
        raise OutOfMemory(f"Tracing took more than {format_size(TRACE_BYTES)}: {advice}.") from None
    except child.Overdue:
        raise InvalidProblem(f"Tracing took more than {TRACE_SECONDS} s: {advice}.") from None
    except child.ChildFailed as failure:
        raise InvalidProblem(f"The model could not be traced: {str(failure)[:400]}") from None
    if isinstance(answer, InvalidProblem):
        raise answer
    return answer


def _trace(job: tuple[Model, Question], send: child.Send) -> Model | InvalidProblem:
    import huggingface_hub.constants

    from knaplab.pytorch.trace.template_jobs import with_templates

    logging.disable(logging.WARNING)  # They are about kernels, and a trace runs none.
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some configurations name other models.
    try:
        return with_templates(*job, send)
    except InvalidProblem as error:
        return InvalidProblem(str(error))


def _why_unreachable(error: BaseException) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "is not in the cache, and offline mode is on: unset HF_HUB_OFFLINE"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return _STATUSES.get(
            status, f"could not be fetched, as the Hub answered {status}: try again"
        )
    return "could not be fetched: check the connection to the Hub"


def _download_config(name: str, send: child.Send) -> bytes | InvalidProblem:
    from huggingface_hub import errors, hf_hub_download

    instead = "or give its config.json"
    try:
        with Path(hf_hub_download(name, "config.json")).open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except errors.GatedRepoError:
        advice = f"is gated: accept its terms on the Hub and set HF_TOKEN, {instead}"
    except errors.RepositoryNotFoundError:
        advice = f"is unknown or private on the Hub: check the name or set HF_TOKEN, {instead}"
    except errors.LocalEntryNotFoundError as error:
        advice = f"{_why_unreachable(error.__cause__ or error)}, {instead}"
    except errors.EntryNotFoundError:
        advice = "has no config.json on the Hub: name a model for transformers"
    except errors.HfHubHTTPError as error:
        advice = f"{_why_unreachable(error)}, {instead}"
    except (OSError, ValueError) as error:
        advice = f"could not be fetched ({type(error).__name__}): try again, {instead}"
    return InvalidProblem(f"The model {name!r} {advice}.")
