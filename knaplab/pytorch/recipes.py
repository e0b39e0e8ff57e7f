"""The models that `knaplab capture` builds from their configurations, with no download."""

import importlib.util
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from knaplab.errors import INSTALL_TORCH
from knaplab.peak.catalogue import MODELS, Entry
from knaplab.pytorch.huggingface import configs

# Inductor's items, with dropout left as masks and no need of a C++ compiler.
BACKEND = "aot_eager_decomp_partition"


@dataclass(frozen=True)
class Recipe:
    entry: Entry

    @property
    def title(self) -> str:
        return self.entry.title

    def build(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return the model in training mode and its keyword inputs.

        A small model is seeded and on the CPU. Any other is on the meta device.
        """
        if not importlib.util.find_spec("transformers"):
            raise ImportError(f"The recipes need transformers: {INSTALL_TORCH}")
        config = configs.config_of(self.entry.config)
        if hasattr(config, "use_cache"):
            config.use_cache = False
        device = torch.device("cpu" if self.entry.has_weights else "meta")
        with device, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = configs.build(config, self.entry.precision, 0)
            inputs = self._inputs(getattr(config, "vocab_size", config.num_labels))
        if config.model_type == "gpt2":
            vars(model)["loss_type"] = "ForCausalLM"  # Without it a warning breaks the graph.
        return model, inputs

    def _inputs(self, classes: int) -> dict[str, Tensor]:
        (name, shape), (_, labels) = self.entry.inputs.items()
        given = torch.randint(classes, shape) if name == "input_ids" else torch.randn(shape)
        targets = given.clone() if labels == shape else torch.randint(classes, labels)
        return {name: given, "labels": targets}


_OFFERED = {name: Recipe(entry) for name, entry in MODELS.items() if entry.inputs}
RECIPES = {name: each for name, each in sorted(_OFFERED.items()) if not each.entry.has_weights}
SMALL_RECIPES = {name: each for name, each in _OFFERED.items() if each.entry.has_weights}
