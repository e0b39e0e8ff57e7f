"""All use of PyTorch's private modules and hooks.

A feature imports only the files that it needs, so a removed hook breaks no other feature.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

TESTED = ("2.13", "2.14", "2.15", "2.16")


def warn_if_untested() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED:
        warnings.warn(
            f"knaplab's capture and compile were tested with PyTorch {TESTED[0]} to {TESTED[-1]}, "
            f"and this is {torch.__version__}. They use its private API, so check your gradients "
            "against eager mode once. kt.checkpoint is not affected.",
            stacklevel=2,
        )


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Turn a missing private name into an error that names the feature which needs it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} cannot run with PyTorch {torch.__version__}, whose private API has changed "
            f"({error}). Install PyTorch {TESTED[0]} to {TESTED[-1]}, or use kt.checkpoint."
        ) from error
