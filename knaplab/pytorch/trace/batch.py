"""Find the modules that a model repeats.

What is traced: a batch, its loss, and how the model is run on it.
"""

import fnmatch
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.problem import whole_number
from knaplab.pytorch.huggingface import with_padding
from knaplab.pytorch.measuring import loss_of

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """A model's arguments, and the loss to compute from its output.

    Attributes
    ----------
    passes
        The forward passes before the backward pass.
    keeps_mode
        Whether a model in evaluation mode stays so. After ``from_pretrained``, a trainer switches.
    others, other_bytes
        Further models that the step runs, and all that the device holds for it beside the model.
    logs_values
        Whether a float that is read outside the model is only logged, so a trace may invent it.
    """

    logs_values: ClassVar[bool] = False

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[..., Tensor] | None = None
    passes: int = 1
    keeps_mode: bool = False
    others: tuple[nn.Module, ...] = ()
    other_bytes: int = 0

    @classmethod
    def of(cls, batch: Any, loss: Callable[..., Tensor] | None = None, passes: int = 1) -> "Batch":
        passes = whole_number(passes, "passes", 1)
        if loss is not None and not callable(loss):
            raise InvalidProblem(f"loss is {loss!r:.60}: give a function of the model's output.")
        if isinstance(batch, Mapping):
            return cls((), dict(batch), loss, passes)
        if not isinstance(batch, Tensor | tuple | list):
            raise InvalidProblem(
                f"batch is a {type(batch).__name__}: give the largest batch as a tensor, "
                "a tuple of arguments or a dict of keyword arguments."
            )
        return cls((batch,) if isinstance(batch, Tensor) else tuple(batch), {}, loss, passes)

    def fullest(self) -> dict[str, Any]:
        """The keyword arguments, with the values that make a step of these shapes take the most."""
        return with_padding(self.kwargs)

    def settings(self) -> dict[str, str]:
        """What else belongs in its signature."""
        return {}

    def undoing(self, run: Callable[[], T]) -> T:
        """Call ``run``, and undo what the step changes outside the model."""
        return run()

    def loss_of(self, output: Any) -> Tensor:
        """A function with two parameters is also given the batch, as the model was."""
        if self.loss is None:
            return loss_of(output)
        parameters = inspect.signature(getattr(self.loss, "forward", self.loss)).parameters.values()
        needed = [
            each
            for each in parameters
            if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        batch = self.kwargs or (self.args[0] if len(self.args) == 1 else self.args)
        return loss_of(self.loss(output, batch) if len(needed) > 1 else self.loss(output))

    def forward(self, model: nn.Module) -> tuple[list[Any], Tensor]:
        """The output of each forward pass, and the sum of their losses."""
        outputs, losses = [], []
        for _ in range(self.passes):
            outputs.append(model(*self.args, **self.kwargs))
            losses.append(self.loss_of(outputs[-1]))
        return outputs, sum(losses[1:], losses[0])


Blocks = str | type | nn.Module | Iterable[str | type | nn.Module]

_LISTS = nn.ModuleList | nn.ModuleDict


def block_paths(model: nn.Module, blocks: Blocks | None) -> list[str]:
    """The paths of the blocks that the caller names, or else of those that repeat."""
    paths = {module: path for path, module in model.named_modules()}
    if blocks is None:
        found = _repeated(model, in_stage=False)
    else:
        is_one = isinstance(blocks, str | type) or not isinstance(blocks, Iterable)
        wishes: Any = (
            [blocks] if is_one else blocks.values() if isinstance(blocks, nn.ModuleDict) else blocks
        )
        found = [module for wish in wishes for module in _named(wish, paths)]
    chosen = {paths[module] for module in found}
    for path in chosen:
        outer = next((other for other in chosen if path.startswith(f"{other}.")), None)
        if outer is not None and blocks is not None:
            raise InvalidProblem(
                f"The block {path!r} lies inside the block {outer!r}: give only one."
            )
    return [
        p for p in paths.values() if p in chosen and not any(p.startswith(f"{o}.") for o in chosen)
    ]


def _named(wish: object, paths: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(wish, str):  # A star stands for one level of the path.
        levels = wish.count(".")
        found = [
            m for m, p in paths.items() if p.count(".") == levels and fnmatch.fnmatchcase(p, wish)
        ]
    elif isinstance(wish, type):
        found = [module for module in paths if isinstance(module, wish)]
    else:
        found = [module for module in paths if module is wish]
    found = [inner for module in found if paths[module] for inner in _callable(module)]
    if not found:
        raise InvalidProblem(
            f"blocks holds {wish!r:.60}, which is no part of this model: give its submodules, "
            "their classes, or paths such as 'model.layers.*'."
        )
    return found


def _callable(module: nn.Module) -> list[nn.Module]:
    """A list of modules is never called itself, so its members stand for it."""
    if isinstance(module, _LISTS):
        return [inner for child in module.children() for inner in _callable(child)]
    return [module]


def _repeated(module: nn.Module, *, in_stage: bool) -> list[nn.Module]:
    parts = [child for child in module.children() if is_composite(child)]
    # One module that a list holds several times repeats too.
    listed = list(module) if isinstance(module, nn.Sequential) else parts
    classes = Counter(class_name(part) for part in listed if part in parts)
    alike = [part for part in parts if classes[class_name(part)] > 1]
    is_list = isinstance(module, nn.ModuleList) or (
        isinstance(module, nn.Sequential) and (alike or in_stage)
    )
    if not (is_list and parts):
        inside = [block for part in parts for block in _repeated(part, in_stage=in_stage)]
        return inside or [block for part in alike for block in _callable(part)]
    are_stages = not in_stage and _are_stages(alike)
    found = []
    for part in parts:
        is_block = (part in alike and not are_stages) or in_stage or len(parts) == 1
        inside = [] if is_block else _repeated(part, in_stage=are_stages)
        found += inside or _callable(part)
    return found


def _are_stages(parts: list[nn.Module]) -> bool:
    """Stages, as in ResNet or Swin, differ in width and are mostly lists of smaller blocks."""
    sizes = list(map(_size, parts))
    inner = sum(_size(block) for part in parts for block in _repeated(part, in_stage=True))
    return len(set(sizes)) == len(sizes) and 2 * inner > sum(sizes)


def is_composite(module: nn.Module) -> bool:
    """Checkpointing one of PyTorch's own single layers would keep just what it saves anyway."""
    is_custom = not type(module).__module__.startswith("torch.nn") and _size(module) > 0
    return any(True for _ in module.children()) or (is_custom and not hasattr(module, "weight"))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def class_name(module: nn.Module) -> str:
    """FSDP2 gives a module a new class with a prefix, and peft has a wrapper for each task."""
    name = type(module).__name__.removeprefix("FSDP")
    return "PeftModel" if name.startswith("PeftModel") else name


def class_lines(model: nn.Module) -> list[str]:
    return [f"{path} {class_name(module)}" for path, module in model.named_modules()]
