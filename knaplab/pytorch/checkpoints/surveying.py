"""Find a model's head, and the parts of its blocks that could run in tiles."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from knaplab.peak.checkpoints.splits import Survey
from knaplab.pytorch.checkpoints.blocks import is_composite
from knaplab.pytorch.checkpoints.draws import Draws
from knaplab.pytorch.checkpoints.rows import Proof, Unproved, prove
from knaplab.pytorch.huggingface.settings import fuses_loss
from knaplab.pytorch.plain.patch import OwnHook, Patch
from knaplab.pytorch.plain.pieces import DRAWS, obstacle_in


class _Seen(NamedTuple):
    """A module's call: the rows and bytes that it is given, and the elements that it returns."""

    rows: int
    given: int
    returned: int
    proof: Proof


class Surveyor:
    """Tries each module as a traced pass calls it."""

    def __init__(self, model: nn.Module, paths: list[str]) -> None:
        self._model, self._is_proving, self._is_fused = model, False, False
        # LoRA's layers on a head repeat, so they count as blocks. They are a part of that head.
        self._paths = [path for path in paths if is_composite(model.get_submodule(path))]
        self._single_layers = set(paths) - set(self._paths)
        self._proved: dict[str, _Seen] = {}
        self._obstacles: dict[str, str] = {}
        self._after_blocks: dict[str, int] = {}  # The elements that each returned.

    def attach(self, draws: Draws) -> set[str]:
        """The trace takes the patches off again."""
        self._model.register_forward_pre_hook(OwnHook(self._before_model), with_kwargs=True)
        for path, module in self._model.named_modules():
            holds_blocks = not path or any(block.startswith(f"{path}.") for block in self._paths)
            if not (holds_blocks or path in self._single_layers):
                Patch(module, partial(self._call, path, draws))
        return self._single_layers

    def _before_model(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._is_fused |= torch.is_grad_enabled() and fuses_loss(kwargs)

    def _call(
        self, path: str, draws: Draws, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        count = draws.count
        output = forward(*args, **kwargs)
        if self._is_proving or not torch.is_grad_enabled():
            return output
        returned = output.numel() if isinstance(output, Tensor) else 0
        if path in self._paths:
            self._after_blocks.clear()
        else:
            self._after_blocks[path] = returned
        try:
            self._is_proving = True
            if obstacle := obstacle_in(module, args, kwargs) or (draws.count > count and DRAWS):
                raise Unproved(obstacle)
            (rows,) = args
            proof = prove(module, forward, rows)
            self._proved[path] = _Seen(rows.shape[:-1].numel(), rows.nbytes, returned, proof)
        except Unproved as error:
            self._obstacles[path] = str(error)
        except Exception:
            self._obstacles[path] = "cannot run on some of the rows alone"
        finally:
            self._is_proving = False
        return output

    def survey(self) -> Survey:
        proved = {path: seen for path, seen in self._proved.items() if path not in self._obstacles}
        outermost = {
            path: seen
            for path, seen in proved.items()
            if not any(path[:n] in proved for n, letter in enumerate(path) if letter == ".")
        }
        parts = {block: _worth_tiling(block, outermost) for block in self._paths}
        rows = [
            outermost[f"{block}.{name}".rstrip(".")].rows
            for block in parts
            for name in parts[block]
        ]
        # Of the modules that return the most, the last to end is the outermost.
        largest = sorted(self._after_blocks, key=self._after_blocks.__getitem__)[::-1]
        head = next((path for path in largest if path in outermost), "")
        obstacle = "no module after the last block treats rows separately" * (not head)
        if largest and largest[0] in self._obstacles:
            obstacle = f"{largest[0]!r} {self._obstacles[largest[0]]}"
        if self._is_fused:
            head, obstacle = "", "the trainer fuses it with the head already"
        return Survey(
            head,
            outermost[head].rows if head else 0,
            obstacle,
            {block: own for block, own in parts.items() if own},
            min(rows, default=0),
        )


def _worth_tiling(block: str, proved: dict[str, _Seen]) -> tuple[str, ...]:
    """The parts that save the most, as an MLP does, and those that cost little, as a norm does."""
    own = {path: seen for path, seen in proved.items() if f"{path}.".startswith(f"{block}.")}
    most = max((seen.proof.saved for seen in own.values()), default=0)
    return tuple(
        path.removeprefix(block).lstrip(".")
        for path, seen in own.items()
        if 2 * seen.proof.saved >= max(seen.given, most * seen.proof.has_products)
    )
