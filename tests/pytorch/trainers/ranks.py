"""One of two gloo ranks, each with a real trainer. It prints its findings."""

import gc
import io
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import accelerate
import torch
from torch.distributed.fsdp import fully_shard

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.private.eager import sharding_of
from tests.pytorch.ranks import hearing, lowest_reading, report
from tests.pytorch.trainers import setups
from tests.pytorch.trainers.recipes import RECIPES
from tests.pytorch.training import peak

ROWS = [{"input_ids": setups.ids(64, seed)} for seed in range(32)]


def with_fsdp2(trainer):
    """accelerate shards only on accelerators. Told that it may, it runs the same code on a CPU."""
    state = trainer.accelerator.state
    # Every new view of that state copies the process's over it.
    state.distributed_type = accelerate.PartialState().distributed_type = (
        accelerate.DistributedType.FSDP
    )
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    trainer.is_fsdp_enabled = True
    return trainer


def reset():
    accelerate.state.AcceleratorState._reset_state()
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_CPU


def untied_or_tied(is_tied):
    model = setups.llama(width=128, vocabulary=4096, tie_word_embeddings=is_tied)
    return with_fsdp2(setups.plain(model, rows=ROWS))


def accumulated_peak(trainer, expected):
    """Of two steps as the trainer calls them. FSDP2 hides the gradients that wait between them."""
    model, device = trainer.model_wrapped, trainer.args.device
    batches, count = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 2, device)

    def steps():
        with trainer.accelerator.no_sync(model):
            assert sharding_of(list(model.modules())).is_unsynced == trainer.is_fsdp_enabled
            trainer.training_step(model, batches[0], count)
        trainer.training_step(model, batches[1], count)
        model.zero_grad()

    def read():
        gc.collect()  # The profiler would subtract what an earlier measurement left.
        return peak_of(steps, device)

    return lowest_reading(read, expected)


def losses_of(trainer):
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def findings(_):
    for name, (make, limit) in {
        "DDP": (partial(setups.plain, rows=ROWS), 7_000_000),
        "DDP, SFT": (partial(setups.sft, rows=ROWS, lora=True), 42_000_000),
        "FSDP2": (partial(untied_or_tied, False), 29_000_000),
        "FSDP2, tied": (partial(untied_or_tied, True), 28_000_000),
    }.items():
        reset()
        expected = losses_of(setups.with_checkpoints(make(), False))
        reset()
        with hearing(messages := []), redirect_stdout(io.StringIO()) as printed:
            plan = kt.checkpoint(trainer := make(), peak=limit)
            found = losses_of(trainer)
            highest = accumulated_peak(trainer, limit)
        yield {
            "name": name,
            "limit": limit,
            "peak": highest,
            "without": plan.peak_without_checkpoints,
            "predicted": plan.peak,
            "shards": plan.shards,
            "plan": str((plan.blocks, plan.splits)),
            "losses": (found, expected),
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
