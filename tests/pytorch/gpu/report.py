"""The table that `make test-gpu` prints, to paste into a report."""

import os
import platform
from importlib import metadata

_PACKAGES = ("transformers", "trl", "peft", "accelerate", "bitsandbytes", "triton")
_COLUMNS = {
    "limit": ("Limit, MB", lambda size: f"{size / 1e6:.2f}"),
    "predicted": ("Predicted", lambda size: f"{size / 1e6:.2f}"),
    "measured": ("Measured", lambda size: f"{size / 1e6:.2f}"),
    "own_peak": ("Own, MB", lambda size: f"{size / 1e6:.2f}"),
    "error": ("Gradient error", lambda share: f"{share:.0e}" if share else "0"),
    "seconds": ("Step, ms", lambda seconds: f"{seconds * 1e3:.0f}"),
    "own_seconds": ("Own, ms", lambda seconds: f"{seconds * 1e3:.0f}"),
}


def lines(results):
    """``results`` has a name, an outcome and a dict of figures for each test."""
    rows = [["Test", "Result", *(title for title, _ in _COLUMNS.values())]]
    for name, outcome, figures in results:
        cells = (show(figures[k]) if k in figures else "" for k, (_, show) in _COLUMNS.items())
        rows.append([name, outcome, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    table = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return [_device(), _versions(), "", *table, "", '"Own" is the trainer\'s own checkpointing.']


def _device():
    import torch

    if not torch.cuda.is_available():
        return "NO GPU: these figures are a stand-in's, on the CPU. Its times say nothing of a GPU."
    card = torch.cuda.get_device_properties(0)
    settings = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
    return (
        f"{card.name}, {card.total_memory / 1e9:.1f} GB, capability {card.major}.{card.minor}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, "
        f"allocator {torch.cuda.get_allocator_backend()} ({settings or 'default settings'})"
    )


def _versions():
    import torch

    import knaplab

    own = f"knaplab {knaplab.__version__}, torch {torch.__version__}"
    return ", ".join([own, *map(_version, _PACKAGES), f"Python {platform.python_version()}"])


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
