"""One of two gloo ranks, each with a real trainer. It prints its findings."""

import io
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import knaplab.pytorch as kt
from tests.checkpoints.ranks import hearing, lowest_reading, report
from tests.checkpoints.training import peak
from tests.trainers import setups
from tests.trainers.recipes import RECIPES

STEPS = 8
ROWS = [{"input_ids": setups.ids(64, seed)} for seed in range(32)]


def with_fsdp2(trainer):
    """accelerate shards only on accelerators. Told that it may, it runs the same code on a CPU."""
    state = trainer.accelerator.state
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    trainer.is_fsdp_enabled = True
    return trainer


def untied_or_tied(is_tied):
    model = setups.llama(width=128, vocabulary=4096, tie_word_embeddings=is_tied)
    return with_fsdp2(setups.plain(model, rows=ROWS, max_steps=STEPS))


def highest(peaks):
    """The profiler misses what gloo's threads free, so of like steps the lowest is the true one."""
    both = [None, None]
    dist.all_gather_object(both, max(min(peaks[n::2]) for n in (0, 1)))
    return max(both)


def findings(_):
    for name, make in {
        "DDP": partial(setups.plain, rows=ROWS, max_steps=STEPS),
        "DDP, SFT": partial(setups.sft, rows=ROWS, max_steps=STEPS, lora=True),
        "FSDP2": partial(untied_or_tied, False),
        "FSDP2, tied": partial(untied_or_tied, True),
    }.items():
        accelerate.state.AcceleratorState._reset_state()
        expected = setups.run(setups.with_checkpoints(make(), False))
        limit = int(0.9 * highest(expected.peaks))
        accelerate.state.AcceleratorState._reset_state()
        with hearing(messages := []), redirect_stdout(io.StringIO()) as printed:
            plan = kt.checkpoint(trainer := make(), peak=limit)
            found = setups.run(trainer)
        yield {
            "name": name,
            "limit": limit,
            "peak": highest(found.peaks),
            "predicted": plan.peak,
            "shards": plan.shards,
            "plan": str((plan.blocks, plan.splits)),
            "losses": (found.losses, expected.losses),
            "warnings": messages,
            "summaries": printed.getvalue().count("This plan"),
        }


def recipe(_):
    model, batch = setups.llama(width=128), {"input_ids": torch.tensor([ROWS[0]["input_ids"]] * 4)}
    batch["labels"] = batch["input_ids"]
    names = {"kt": kt, "fully_shard": fully_shard, "model": model.train(), "batch": batch}
    with hearing(messages := []):
        exec(RECIPES["FSDP2 and DDP"], names)
        plan = names["plan"]
        found = lowest_reading(partial(peak, model, batch), 1.02 * plan.peak)
    yield {"peak": found, "predicted": plan.peak, "shards": plan.shards, "warnings": messages}


if __name__ == "__main__":
    rank = sys.argv[1]
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1"}
    os.chdir(Path(sys.argv[2]).parent)
    report(findings, recipe)
