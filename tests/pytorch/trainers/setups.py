"""Real trainers on small models, and runs of them whose steps PyTorch's profiler measures."""

import gc
import random
import tempfile
from functools import partial
from typing import NamedTuple

import datasets
import peft
import torch
import transformers as hf
import trl

from knaplab.pytorch.measuring import peak_of
from tests.pytorch.tiny_llama import new_llama, tokenizer_of

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{n}" for n in range(3, 512))]
LORA = partial(peft.LoraConfig, r=4, target_modules="all-linear", lora_dropout=0.1)
datasets.disable_progress_bars()


def tokenizer(**options):
    return tokenizer_of(WORDS, "<unk>", **options)


def llama(quantized=False, width=64, vocabulary=512, **options):
    model = new_llama(width, vocabulary, **options)
    if not quantized:
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        bits = hf.BitsAndBytesConfig(load_in_4bit=True)
        return hf.LlamaForCausalLM.from_pretrained(folder, quantization_config=bits)


def lengths(count=16, longest=96, seed=0):
    """One row is much longer than the rest, and no sampler puts it first."""
    draw = random.Random(seed)
    own = [draw.randint(longest // 6, longest // 2) for _ in range(count)]
    own[(7 + seed) % count] = longest
    return own


def ids(length, seed=0):
    return random.Random(length + seed).choices(range(3, len(WORDS)), k=length)


def text(length, seed=0):
    return " ".join(WORDS[n] for n in ids(length, seed)) + " "


def arguments(kind, **options):
    usual = {
        "output_dir": "run",
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return kind(**usual | options)


def plain(model=None, kind=hf.Trainer, rows=None, lora=False, given=(), **options):
    model = model or llama()
    rows = [{"input_ids": ids(n)} for n in lengths()] if rows is None else rows
    return kind(
        peft.get_peft_model(model, LORA(task_type="CAUSAL_LM")) if lora else model,
        arguments(hf.TrainingArguments, **options),
        hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        rows,
        rows,
        **dict(given),
    )


def seq2seq(**options):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_ff": 256, "d_kv": 16, "num_heads": 4, "num_layers": 2}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=512, decoder_start_token_id=0, **sizes)
    )
    pairs = zip(lengths(), lengths(longest=64, seed=3), strict=True)
    rows = datasets.Dataset.from_list([{"input_ids": ids(a), "labels": ids(b)} for a, b in pairs])
    collator = hf.DataCollatorForSeq2Seq(tokenizer(), model)
    args = arguments(hf.Seq2SeqTrainingArguments, **options)
    return hf.Seq2SeqTrainer(model, args, collator, rows, rows)


def _of_trl(kind, config, rows, lora=False, quantized=False, streamed=False, given=(), **options):
    data = datasets.Dataset.from_list(rows)
    return kind(
        model=llama(quantized),
        args=arguments(config, **options),
        train_dataset=data.to_iterable_dataset() if streamed else data,
        processing_class=tokenizer(),
        peft_config=LORA(task_type="CAUSAL_LM") if lora or quantized else None,
        **dict(given),
    )


def sft(rows=None, **options):
    rows = rows or [{"text": text(n)} for n in lengths(24 if options.get("packing") else 16)]
    return _of_trl(trl.SFTTrainer, trl.SFTConfig, rows, **{"max_length": 80} | options)


def dpo(sizes=None, **options):
    sizes = sizes or zip(*(lengths(longest=48, seed=seed) for seed in range(3)), strict=True)
    rows = [{"prompt": text(a), "chosen": text(b, 1), "rejected": text(c, 2)} for a, b, c in sizes]
    given = {} if options.get("lora") else {"ref_model": llama()}
    options = {"per_device_train_batch_size": 2, "given": given} | options
    return _of_trl(trl.DPOTrainer, trl.DPOConfig, rows, **options)


def grpo(**options):
    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    rows = [{"prompt": text(n)} for n in lengths(8, longest=64)]
    options = {"num_generations": 2, "max_completion_length": 16} | options
    return _of_trl(trl.GRPOTrainer, trl.GRPOConfig, rows, given={"reward_funcs": reward}, **options)


def distillation(**options):
    rows = [{"prompt": text(n)} for n in lengths(8, longest=64)]
    options = {"max_completion_length": 16, "given": {"teacher_model": llama(width=32)}} | options
    return _of_trl(trl.DistillationTrainer, trl.DistillationConfig, rows, **options)


def with_checkpoints(trainer, are_on):
    trainer.args.activation_checkpointing = are_on
    return trainer


class Run(NamedTuple):
    """``peaks`` has each step's, with the gradients that earlier steps left."""

    peaks: list
    logs: list
    weights: dict
    random_state: torch.Tensor

    @property
    def losses(self):
        return [each["loss"] for each in self.logs if "loss" in each]


def run(trainer, **options):
    inner, peaks = trainer.training_step, []

    def measured(*args, **kwargs):
        gradients = (p.grad for p in trainer.model.parameters() if p.grad is not None)
        held, losses = sum(getattr(g, "_local_tensor", g).nbytes for g in gradients), []
        peaks.append(
            held + peak_of(lambda: losses.append(inner(*args, **kwargs)), trainer.args.device)
        )
        return losses[0]

    trainer.training_step = measured
    trainer.remove_callback(hf.PrinterCallback)
    gc.collect()  # The profiler would subtract what an earlier measurement left.
    trainer.train(**options)
    trainer.training_step = inner
    timeless = [
        {k: v for k, v in each.items() if "time" not in k and "second" not in k}
        for each in trainer.state.log_history
    ]
    return Run(peaks, timeless, trainer.model.state_dict(), torch.get_rng_state())
