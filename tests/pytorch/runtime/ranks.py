"""Chunks and tiles on one of two gloo ranks: `python -m tests.pytorch.runtime.ranks RANK FILE`."""

import copy
from functools import partial

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import peak_of
from tests.pytorch.ranks import hearing, lowest_reading, report
from tests.pytorch.runtime.models import distance, gpt, shifted


def sharded(model, apart=lambda _: [], **options):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.blocks, *apart(model)):
        fully_shard(part, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


# How a model is wrapped, whether its head is tied, and whether its loss is outside it.
CASES = {
    "DDP": (DistributedDataParallel, True, False),
    "DDP, loss outside": (DistributedDataParallel, False, True),
    "DDP, unused": (partial(DistributedDataParallel, find_unused_parameters=True), False, False),
    "FSDP2": (sharded, True, False),
    "FSDP2, loss outside": (partial(sharded, reshard_after_forward=True), True, True),
    "FSDP2, head apart": (partial(sharded, apart=lambda m: [m.head]), False, False),
    "FSDP2, with the norm": (partial(sharded, apart=lambda m: [[m.norm, m.head]]), False, True),
}


def finding(rank, name, wrap, is_tied, is_outside):
    model, whole = gpt(tokens=1024, is_tied=is_tied)
    ids, labels = (tensor[rank : rank + 1] for tensor in whole.values())
    plain, model = wrap(copy.deepcopy(model)), wrap(model)
    batch = {"ids": ids} if is_outside else {"ids": ids, "labels": labels}

    def loss_of(output):
        return shifted(output, labels) if is_outside else output["loss"]

    def accumulate(model):
        model.zero_grad()
        for _ in range(2):
            loss_of(model(**batch)).backward()

    def gradients(model):
        accumulate(model)
        found = {name: each.grad for name, each in model.named_parameters()}
        return {k: g.full_tensor() if hasattr(g, "full_tensor") else g for k, g in found.items()}

    plan = kt.checkpoint(model, batch, peak="3.5 MB", loss=loss_of if is_outside else None)
    assert plan.chunks
    assert plan.tiles
    with hearing(messages := []):
        found = float(distance(gradients(model), gradients(plain)))
        read = partial(peak_of, partial(accumulate, model), torch.device("cpu"))
        peak = lowest_reading(read, plan.limit)
    return {
        "name": name,
        "plan": str((plan.blocks, plan.splits)),
        "distance": found,
        "limit": plan.limit,
        "predicted": plan.peak,
        "peak": peak,
        "warnings": messages,
    }


if __name__ == "__main__":
    report(lambda rank: (finding(rank, name, *case) for name, case in CASES.items()))
