"""Find the modules that a model repeats."""

import fnmatch
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from knaplab.errors import InvalidProblem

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
