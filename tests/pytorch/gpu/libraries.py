"""The branches that the model libraries take on CUDA. Import a library before standing in."""

import sys
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.pytorch.gpu.by_address import Triton

_PADS_FOR_CUDNN = ("SFTConfig", "DPOConfig", "GRPOConfig")


def patches(card):
    yield from _optimizers()
    if sys.modules.keys() & {"accelerate", "transformers"} and find_spec("accelerate"):
        yield from _accelerate()
    if "trl" in sys.modules:
        yield from _trl(card)
    if sys.modules.keys() & {"bitsandbytes", "peft"} and find_spec("bitsandbytes"):
        yield from _bitsandbytes()


def _optimizers():
    """By default they update all parameters at once, which takes more memory."""
    module = import_module("torch.optim.optimizer")
    yield patch.object(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def _accelerate():
    """On a CPU it ignores float16. On a GPU that means autocast and a scaled loss."""
    from accelerate import Accelerator

    initialise = Accelerator.__init__

    @wraps(initialise)
    def with_scaler(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    yield patch.object(Accelerator, "__init__", with_scaler)


def _trl(card):
    """Its fused head scores only labelled rows, with Triton, and sums products in float32."""
    import trl
    from trl.kernels import chunked_logprob as head

    def add_product(total, first, second):
        torch.addmm(total, first, second, out_dtype=torch.float32, out=total)

    yield _always_true(head._use_triton)
    yield patch.object(head, "_addmm_fp32", add_product)
    yield patch.object(head, "triton", SimpleNamespace(cdiv=lambda a, b: -(-a // b)), create=True)
    yield patch.object(head, "_forward_kernel", Triton(head._forward_tile))
    yield patch.object(head, "_backward_kernel", Triton(head._backward_tile))
    if card.get_device_capability()[0] == 9:
        for config in (getattr(trl, name) for name in _PADS_FOR_CUDNN):
            yield patch.object(config, "__post_init__", _keeping_auto(config.__post_init__))


def _keeping_auto(finish):
    """Where cuDNN runs attention, "auto" reaches the trainer, which pads to a multiple of 128."""

    def finished(config):
        is_auto = config.pad_to_multiple_of == "auto"
        finish(config)
        if is_auto:
            config.pad_to_multiple_of = "auto"

    return finished


def _bitsandbytes():
    """4-bit weights are never repacked for AVX-512."""
    from bitsandbytes.nn import modules

    yield patch.object(modules, "has_avx512bf16", lambda: False)


@contextmanager
def _always_true(function):
    """Change a function itself, as many modules import it by name, and some only later."""
    original, function.__code__ = function.__code__, (lambda _: True).__code__
    try:
        yield
    finally:
        function.__code__ = original
