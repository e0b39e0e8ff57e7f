"""Trainers as people set them up for a GPU, in 16 bits, and measured runs of them.

Padded and full batches both come first and second in a step, so the planned one is sure to come.
"""

import random
import tempfile
import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf

from knaplab.pytorch.measuring import peak_of
from tests.pytorch.gpu.devices import IS_REAL
from tests.pytorch.tiny_llama import new_llama, tokenizer_of

WIDTH, WORDS, TOKENS, STEPS = (1024, 8192, 1024, 4) if IS_REAL else (64, 512, 128, 2)
_GENERATED, _PROMPT = 128 if IS_REAL else 16, 4


def llama(gpu, weights):
    """``weights`` is "full", "LoRA" or "QLoRA". Only "full" is in float32."""
    options = {"dtype": torch.float32 if weights == "full" else gpu.half}
    if weights == "QLoRA":
        pytest.importorskip("bitsandbytes")
        options["device_map"] = {"": gpu.device}
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=gpu.half,
            bnb_4bit_use_double_quant=True,
        )
    model = new_llama(WIDTH, WORDS, heads=WIDTH // 128 if IS_REAL else 4)
    if "device_map" not in options:
        return model.to(gpu.device, options["dtype"])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return hf.LlamaForCausalLM.from_pretrained(folder, **options)


def _lora(weights):
    if weights == "full":
        return None
    # With the usual zeros, half of the adapters would have no gradient to compare.
    return pytest.importorskip("peft").LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        target_modules="all-linear",
        lora_dropout=0.05,
        init_lora_weights=False,
    )


def _tokenizer():
    return tokenizer_of(["<pad>", "<eos>", *map(str, range(2, WORDS))], "<pad>")


def _rows(length, size=4):
    draw = random.Random(length)
    shorter = [n % (4 * size) in (0, 3 * size) for n in range(2 * size * STEPS)]
    return [draw.choices(range(2, WORDS), k=length - each) for each in shorter]


def _text(ids):
    return " ".join(map(str, ids)) + " "


def _arguments(kind, gpu, **options):
    usual = {
        "output_dir": "run",
        "use_cpu": not IS_REAL,
        "bf16": gpu.half == torch.bfloat16,
        "fp16": gpu.half == torch.float16,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "logging_steps": 1,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return kind(**usual | options)


def _plain(gpu, weights):
    model = llama(gpu, weights)
    if lora := _lora(weights):
        model = pytest.importorskip("peft").get_peft_model(model, lora)
    collator = hf.DataCollatorForLanguageModeling(_tokenizer(), mlm=False)
    rows = [{"input_ids": ids} for ids in _rows(TOKENS)]
    return hf.Trainer(model, _arguments(hf.TrainingArguments, gpu), collator, rows)


def _of_trl(name, gpu, weights, rows, given=(), **options):
    trl = pytest.importorskip("trl")
    return getattr(trl, f"{name}Trainer")(
        model=llama(gpu, weights),
        args=_arguments(getattr(trl, f"{name}Config"), gpu, **options),
        train_dataset=pytest.importorskip("datasets").Dataset.from_list(rows),
        processing_class=_tokenizer(),
        peft_config=_lora(weights),
        **dict(given),
    )


def _sft(gpu, weights):
    return _of_trl("SFT", gpu, weights, [{"input_ids": ids} for ids in _rows(TOKENS)])


def _dpo(gpu, weights):
    rows = [
        {"prompt": _text(ids[:_PROMPT]), "chosen": _text(ids[_PROMPT:]), "rejected": _text(other)}
        for ids in _rows(TOKENS - 1, size=2)  # TRL adds the last token.
        for other in [sorted(ids[_PROMPT:])]
    ]
    return _of_trl("DPO", gpu, weights, rows, per_device_train_batch_size=2)


def _grpo(gpu, weights):
    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    return _of_trl(
        "GRPO",
        gpu,
        weights,
        [{"prompt": _text(ids)} for ids in _rows(TOKENS - _GENERATED, size=4)],
        {"reward_funcs": reward},
        num_generations=2,
        max_completion_length=_GENERATED,
        generation_kwargs={"min_new_tokens": _GENERATED},
        shuffle_dataset=False,
        pad_to_multiple_of=_GENERATED,
        beta=0.1,
    )


def trainer_for(gpu, setup):
    """``setup`` is the trainer's name and its weights, such as "SFT, QLoRA"."""
    name, weights = setup.split(", ")[:2]
    trainer = {"Trainer": _plain, "SFT": _sft, "DPO": _dpo, "GRPO": _grpo}[name](gpu, weights)
    if name != "GRPO":
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
    if trainer.args.fp16:  # From its usual start the scale overflows, and the first steps are lost.
        trainer.accelerator.scaler._init_scale = 256.0
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def with_own_checkpoints(trainer):
    trainer.args.activation_checkpointing = True
    return trainer


class Run(NamedTuple):
    """The highest peak, with the gradients that it began with, and the fastest batch's time.

    ``gradients`` are those of the first update, as a NumPy array so that no card holds them.
    """

    peak: int
    seconds: float
    losses: list
    gradients: object


def run(trainer):
    step, peaks, times, first = trainer.training_step, [], [], []

    def gradients():
        return [each.grad for each in trainer.model.parameters() if each.grad is not None]

    def measured(model, inputs, *args):
        trainer.model.train()
        inputs = trainer._prepare_inputs(inputs)  # GRPO generates here, which no plan counts.
        held, losses = sum(each.nbytes for each in gradients()), []
        torch.cuda.synchronize()
        began = time.perf_counter()
        with patch.object(trainer, "_prepare_inputs", lambda prepared: prepared):
            peak = peak_of(lambda: losses.append(step(model, inputs, *args)), trainer.args.device)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        peaks.append(held + peak)
        return losses[0]

    class Watcher(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            if not first:
                first.extend(each.cpu().float().numpy().astype(float) for each in gradients())

    trainer.training_step = measured
    trainer.add_callback(Watcher)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return Run(max(peaks), min(times), losses, np.concatenate([each.ravel() for each in first]))
