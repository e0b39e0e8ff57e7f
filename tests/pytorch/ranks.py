"""One of two gloo ranks: `python -m tests.pytorch.ranks RANK FILE`. It prints its findings."""

import copy
import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.small_models import build
from tests.pytorch.training import peak, train


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def halves(rank, **sizes):
    model, batch = build("Llama", width=128, batch=4, layers=4, **sizes)
    return model, {name: tensor[2 * rank : 2 * rank + 2] for name, tensor in batch.items()}


@contextmanager
def hearing(messages):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    messages += [str(each.message) for each in caught if "knaplab" in each.filename]


def gradients(model, batch):
    found = train(model, batch)[1].values()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def lowest_reading(read, expected):
    """The profiler misses what gloo's threads free, so a reading can be too high but never too low.

    The ranks must run equally many steps, so both go on until both have a low reading.
    """
    lowest, are_low = float("inf"), [False, False]
    for _ in range(40):
        lowest = min(lowest, read())
        dist.all_gather_object(are_low, lowest <= expected)
        if all(are_low):
            break
    return lowest


def findings(rank):
    for wrap, order in (
        (torch.nn.parallel.DistributedDataParallel, "before"),
        (sharded, "before"),
        (sharded, "after"),
    ):
        model, batch = halves(rank, tokens=64)
        eager = wrap(copy.deepcopy(model))
        expected, limit = gradients(eager, batch), int(0.85 * peak(eager, batch))
        # A measured peak varies with the timing of gloo's threads, and the ranks need one limit.
        limits = [None, None]
        dist.all_gather_object(limits, limit)
        limit = max(limits) if wrap is sharded else int(0.9 * max(limits))
        if order == "after":
            model = wrap(model)
        plan = kt.checkpoint(model, batch, peak=limit)
        if order == "before":
            model = wrap(model)
        with hearing(messages := []):
            torch.testing.assert_close(gradients(model, batch), expected)
        yield {
            "limit": limit,
            "peak": lowest_reading(
                partial(peak, model, batch),
                min(limit, 1.05 * plan.peak) if order == "after" else limit,
            ),
            "predicted": plan.peak,
            "plan": str(plan.blocks),
            "warnings": messages,
            "difference": "2 FSDP2 shards" if (wrap, order) == (sharded, "before") else "",
        }


def accumulate(model, batch, syncs):
    for is_last in (False, False, True):
        model.set_requires_gradient_sync(syncs or is_last)
        model(**batch).loss.backward()
    model.zero_grad()


def changes(rank):
    """FSDP2's settings that take more memory, made after the plan."""
    for difference, options in {
        "without synchronising": {},
        "keeps the weights gathered": {"reshard_after_forward": False},
        "gathered in bfloat16": {
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        },
    }.items():
        model, batch = halves(rank, tokens=128)
        other = sharded(copy.deepcopy(model), **options)
        other.set_requires_gradient_sync(bool(options))
        lowest = kt.checkpoint(other, batch, peak="min")
        limit = (3 * lowest.limit + lowest.peak_without_checkpoints) // 4
        if not options:
            sharded(model)
        plan = kt.checkpoint(model, batch, peak=limit)
        if options:
            sharded(model, **options)
        steps = partial(accumulate, model, batch, syncs=bool(options))
        with hearing(messages := []):
            steps()
            found = lowest_reading(partial(peak_of, steps, torch.device("cpu")), limit)
        yield {
            "limit": limit,
            "peak": found,
            "plan": str(plan.blocks),
            "warnings": messages,
            "difference": difference,
        }


def on_two_ranks(module, folder):
    """What each rank of a module such as this one finds."""
    command = [sys.executable, "-m", module]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, n, folder / "store"], stdout=subprocess.PIPE, env=environment)
        for n in "01"
    ]
    try:
        return [json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def report(*sources):
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    print(json.dumps([each for source in sources for each in source(dist.get_rank())]))
    dist.destroy_process_group()


if __name__ == "__main__":
    report(findings, changes)
