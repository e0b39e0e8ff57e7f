"""The GPUs that `make test-gpu` runs on: the real one, or else a stand-in for two cards."""

import gc
from contextlib import contextmanager
from typing import NamedTuple

import torch

from knaplab.pytorch.gpu import warm_up
from tests.pytorch.gpu.card import WORKSPACES
from tests.pytorch.gpu.stand_in import standing_in

IS_REAL = torch.cuda.is_available()
NAMES = ("CUDA",) if IS_REAL else ("T4", "H100")


class Gpu(NamedTuple):
    """A card, and the 16-bit dtype that it is fast in."""

    name: str
    device: torch.device
    half: torch.dtype

    def autocast(self):
        return torch.autocast(self.device.type, self.half)


@contextmanager
def opened(name):
    """A GPU with nothing cached, on which cuBLAS has its workspaces."""
    gc.collect()
    if not IS_REAL:
        with standing_in(name, workspace=WORKSPACES[name]):
            yield _described(name, torch.device("cpu"))
        return
    torch.cuda.empty_cache()
    # TF32 and cuDNN's other algorithms would round two runs differently.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield _described(torch.cuda.get_device_name(), torch.device("cuda", 0))


def _described(name, device):
    warm_up(device)
    is_old = torch.cuda.get_device_capability() < (8, 0)
    return Gpu(name, device, torch.float16 if is_old else torch.bfloat16)
