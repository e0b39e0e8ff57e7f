"""Find a model's blocks: the modules that the user names, or those that the model repeats."""

import fnmatch
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from knaplab.errors import InvalidProblem

Blocks = str | type | nn.Module | Iterable[str | type | nn.Module]

_LISTS = nn.ModuleList | nn.ModuleDict


def block_paths(model: nn.Module, blocks: Blocks | None) -> list[str]:
    """Return the paths of the blocks, in the model's order."""
    paths = {module: path for path, module in model.named_modules()}
    if blocks is None:
        found = _repeated(model, in_stage=False)
    else:
        is_one = isinstance(blocks, str | type) or not isinstance(blocks, Iterable)
        selectors: Any = (
            [blocks] if is_one else blocks.values() if isinstance(blocks, nn.ModuleDict) else blocks
        )
        found = [module for selector in selectors for module in _selected(selector, paths)]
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


def _selected(selector: object, paths: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(selector, str):  # A star stands for one level of the path.
        levels = selector.count(".")
        found = [
            m
            for m, p in paths.items()
            if p.count(".") == levels and fnmatch.fnmatchcase(p, selector)
        ]
    elif isinstance(selector, type):
        found = [module for module in paths if isinstance(module, selector)]
    else:
        found = [module for module in paths if module is selector]
    found = [inner for module in found if paths[module] for inner in _called_modules(module)]
    if not found:
        raise InvalidProblem(
            f"blocks holds {selector!r:.60}, which is no part of this model: give its submodules, "
            "their classes, or paths such as 'model.layers.*'."
        )
    return found


def _called_modules(module: nn.Module) -> list[nn.Module]:
    """The module itself, or the members of a list of modules, which is never called."""
    if isinstance(module, _LISTS):
        return [inner for child in module.children() for inner in _called_modules(child)]
    return [module]


def _repeated(module: nn.Module, *, in_stage: bool) -> list[nn.Module]:
    """The outermost modules of which there are several alike, looking inside stages."""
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
        return inside or [block for part in alike for block in _called_modules(part)]
    are_stages = not in_stage and _are_stages(alike)
    found = []
    for part in parts:
        is_block = (part in alike and not are_stages) or in_stage or len(parts) == 1
        inside = [] if is_block else _repeated(part, in_stage=are_stages)
        found += inside or _called_modules(part)
    return found


def _are_stages(parts: list[nn.Module]) -> bool:
    """Whether modules are stages, as in ResNet or Swin: lists of blocks that differ in width."""
    sizes = list(map(_size, parts))
    inner = sum(_size(block) for part in parts for block in _repeated(part, in_stage=True))
    return len(set(sizes)) == len(sizes) and 2 * inner > sum(sizes)


def is_composite(module: nn.Module) -> bool:
    """Whether a module is more than one layer. Checkpointing a single layer frees nothing."""
    is_custom = not type(module).__module__.startswith("torch.nn") and _size(module) > 0
    return any(True for _ in module.children()) or (is_custom and not hasattr(module, "weight"))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def class_name(module: nn.Module) -> str:
    """A module's class, without FSDP2's prefix or the suffix of peft's wrapper for a task."""
    name = type(module).__name__.removeprefix("FSDP")
    return "PeftModel" if name.startswith("PeftModel") else name


def class_lines(model: nn.Module) -> list[str]:
    return [f"{path} {class_name(module)}" for path, module in model.named_modules()]
