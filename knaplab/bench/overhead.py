"""What replaying, comparing and checking add to a step, beside PyTorch's own checkpoints."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.utils.checkpoint import checkpoint

from knaplab.bench.architectures import build
from knaplab.bench.report import Report, counting
from knaplab.pytorch.checkpoints.applying import apply
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.request import Request, signed
from knaplab.pytorch.huggingface.caches import skip_caches
from knaplab.pytorch.measuring import seconds_of
from knaplab.pytorch.plain.recompute import VERIFY_EVERY
from knaplab.units import format_seconds

Sizes = tuple[int, int, int, int]  # Width, batch, tokens and layers.


def overhead(report: Report, models: dict[str, Sizes], rounds: int) -> None:
    """Noise in a long step hides 1%, so the fixed part is timed on tiny tensors."""
    rows, shares = [], []
    for name, sizes in counting(models.items(), "overhead"):
        stock, ours, verified = _times(name, sizes, rounds)
        tiny_stock, tiny_ours, _ = _times(name, (16, 1, 4, sizes[-1]), 20 * rounds)
        fixed, comparing = _more(tiny_ours, tiny_stock), _more(verified, ours)
        shares.append((fixed + max(0, comparing) / VERIFY_EVERY) / median(stock))
        times = (f"{1e3 * seconds:.1f} ms" for seconds in (fixed, comparing))
        direct = _more(ours, stock) / median(stock)
        rows.append(
            [name, format_seconds(median(stock)), *times, f"{shares[-1]:.2%}", f"{direct:+.1%}"]
        )
    head = ("Model", "PyTorch's", "Each step", "A compared step", "Share", "Timed whole")
    report.table("What the guarantees add to a checkpoint of every block", head, rows)
    report.target("The guarantees add under 1% to a step", f"{max(shares):.2%}", max(shares) < 0.01)


def _times(name: str, sizes: Sizes, rounds: int) -> list[list[float]]:
    """Steps under PyTorch's checkpoints, under ours, and under ours with every pass compared."""
    stock, inputs = build(name, *sizes)
    batch, request = Batch.of(inputs), Request.of(stock, "min", None, None, True, None, None)
    planning = request.traced(stock, batch).whole
    plan = planning.plan(planning.every_block, 2**60)
    plan = signed(plan, request.signature(stock, batch), planning.record)
    ours, verified = copy.deepcopy(stock), copy.deepcopy(stock)
    apply(ours, plan, verify_every=0)
    apply(verified, plan, verify_every=1)
    skip_caches(stock)
    for block in map(stock.get_submodule, request.paths):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def step(model: torch.nn.Module) -> Callable[[], None]:
        model.zero_grad()
        return lambda: batch.forward(model)[1].backward()

    cpu, models = torch.device("cpu"), (stock, ours, verified)
    _warm_up, *times = [[seconds_of(step(m), cpu) for m in models] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*times, strict=True)]


def _more(mine: list[float], theirs: list[float]) -> float:
    return median(a - b for a, b in zip(mine, theirs, strict=True))
