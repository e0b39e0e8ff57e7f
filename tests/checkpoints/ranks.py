"""One of two gloo ranks: `python -m tests.checkpoints.ranks RANK FILE`. It prints its findings."""

import copy
import json
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import knaplab.pytorch as kt
from knaplab.bench.architectures import build
from tests.checkpoints.training import peak, train


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradients(model, batch):
    found = train(model, batch)[1].values()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def lowest_reading(model, batch, expected):
    """The profiler misses what gloo's threads free, so a reading can be too high but never too low.

    The ranks must run equally many steps, so both go on until both have a low reading.
    """
    lowest, are_low = float("inf"), [False, False]
    for _ in range(40):
        lowest = min(lowest, peak(model, batch))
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
        model, batch = build("Llama", width=128, batch=4, tokens=64, layers=4)
        batch = {name: tensor[2 * rank : 2 * rank + 2] for name, tensor in batch.items()}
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
        with warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(gradients(model, batch), expected)
        yield {
            "limit": limit,
            "peak": lowest_reading(
                model, batch, min(limit, 1.05 * plan.peak) if order == "after" else limit
            ),
            "predicted": plan.peak,
            "plan": str(plan.blocks),
        }


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    print(json.dumps(list(findings(int(sys.argv[1])))))
    dist.destroy_process_group()
