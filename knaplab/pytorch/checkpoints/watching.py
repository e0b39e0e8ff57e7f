"""Run one forward and backward pass on stand-in tensors, and turn what was seen into a record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.record import OUTSIDE, Block, Call, Record, Sizes, Structure
from knaplab.pytorch import stand_ins
from knaplab.pytorch.checkpoints import gpu, plain
from knaplab.pytorch.checkpoints.blocks import class_name
from knaplab.pytorch.checkpoints.inputs import Batch, autocast_of, digest_of, shapes_in
from knaplab.pytorch.checkpoints.recorder import NEVER, OpenCall, Recorder
from knaplab.pytorch.checkpoints.shapes import FEW_ELEMENTS, Shapes
from knaplab.pytorch.measuring import graph_of
from knaplab.pytorch.private.hollow import Hollow, layout_of
from knaplab.pytorch.private.tensors import gathered_dtype, hook_tables, tensors_in


class WatchedPass:
    """Runs the pass when it is made."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        paths: list[str],
        home: torch.device,
        shapes: Shapes | None,
        as_gpu: bool,
    ) -> None:
        self.model, self.paths, self.home = model, paths, home
        self.kernels, self.is_hollow = "cuda" if as_gpu else home.type, shapes is not None
        self.recorder = Recorder(shapes, self.kernels)
        self.shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in paths]
        self.buffers: list[dict[str, int]] = [{} for _ in paths]
        self.input_keys: list[set[Any]] = []
        self.gradients: dict[int, int] = {}
        self.dtype = gathered_dtype(model)
        self.residents = self._residents(batch)
        inputs = batch.args, _with_padding(batch.kwargs)
        with ExitStack() as stack:
            args, kwargs = stack.enter_context(stand_ins.replaced(model, inputs, self._stand_in))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.clear_autocast_cache)
            self._watch(stack)
            torch.clear_autocast_cache()
            with (
                self.recorder,
                torch.autograd.graph.saved_tensors_hooks(self.recorder.pack, self.recorder.unpack),
            ):
                with gpu.GpuKernels() if as_gpu else nullcontext():
                    output = model(*args, **kwargs)
                    loss = Batch(args, kwargs, batch.loss).loss_of(output)
                torch.clear_autocast_cache()
                self.outputs = self._numbers(output)
                self.backward_start = self.recorder.mark("the backward pass begins")
                with torch.autocast(home.type, enabled=False), self._watching_backward(loss):
                    loss.backward()
                self.end = self.recorder.mark("the step ends") + 1

    def _stand_in(self, tensor: Tensor) -> Tensor:
        is_parameter, is_sharded = isinstance(tensor, nn.Parameter), hasattr(tensor, "to_local")
        dtype = self.dtype if self.dtype and is_parameter else tensor.dtype
        device = self.home if tensor.is_meta else tensor.device
        layout = layout_of(tensor)._replace(offset=0, dtype=dtype, device=device)
        is_small = not tensor.is_floating_point() or tensor.numel() <= FEW_ELEMENTS
        made: Tensor
        if self.is_hollow and (
            is_parameter or not is_small or (tensor.is_meta and tensor.is_floating_point())
        ):
            made = Hollow(layout)
            made._is_param = is_parameter
        elif tensor.is_meta or is_sharded:
            made = layout.zeros()
        else:
            made = tensor.detach() if is_parameter else tensor.detach().clone()
        if is_parameter and not isinstance(made, Hollow):
            made = nn.Parameter(made, False)
        return made.requires_grad_(tensor.requires_grad)

    def _residents(self, batch: Batch) -> list[tuple[int, int, int, bool]]:
        """The bytes of each tensor that exists before the step, its block, width and training."""
        owners = {
            parameter: number
            for number, path in enumerate(self.paths)
            for parameter in self.model.get_submodule(path).parameters()
        }
        rows = [
            (
                p.numel() * p.element_size(),
                owners.get(p, OUTSIDE),
                p.element_size(),
                p.requires_grad,
            )
            for p in self.model.parameters()
        ]
        others = dict.fromkeys([*self.model.buffers(), *tensors_in((batch.args, batch.kwargs))])
        return rows + [(t.numel() * t.element_size(), OUTSIDE, 0, False) for t in others]

    def _watch(self, stack: ExitStack) -> None:
        """`stand_ins.replaced` undoes what is set on the modules here."""
        modules = self.recorder.modules
        if not self.model.training:  # As after from_pretrained: a trainer will switch it.
            self.model.train()
        for path, module in self.model.named_modules():
            for table in hook_tables(module):  # FSDP2's would gather weights that are not there.
                stack.callback(_refill, table, dict(table))
                _refill(table, {key: hook for key, hook in table.items() if not _is_fsdps(hook)})
            module.register_forward_pre_hook(lambda *_, path=path: modules.append(path))
            module.register_forward_hook(lambda *_: modules.__delitem__(-1))
            if getattr(module, "gradient_checkpointing", None) is True:
                module.gradient_checkpointing = False
        for handle in plain.skip_caches(self.model):
            stack.enter_context(handle)
        for number, block in enumerate(map(self.model.get_submodule, self.paths)):
            block.forward = partial(self._call, number, block, block.forward)

    def _call(
        self, number: int, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if (
            recorder.call != OUTSIDE
            or not torch.is_grad_enabled()
            or hasattr(self, "backward_start")
        ):
            return forward(*args, **kwargs)
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            raise InvalidProblem(
                f"The block {self.paths[number]!r} is given a key-value cache, which recomputing "
                "would write twice. Leave the cache out of the batch, or set use_cache=False."
            )
        for name, shape in shapes_in(args, kwargs).items():
            known = self.shapes[number].get(name, shape)
            self.shapes[number][name] = tuple(map(max, known, shape))
        start, writes = recorder.mark("a block begins"), len(recorder.writes)
        before = dict(block.named_buffers())
        recorder.call = len(recorder.calls)
        recorder.calls.append(OpenCall(number, start, start, self._numbers((args, kwargs))))
        self.input_keys.append(set(map(recorder.key_of, tensors_in((args, kwargs)))))
        with plain.no_autocast_cache():
            output = forward(*args, **kwargs)
        recorder.calls[-1].end, recorder.call = len(recorder.moments), OUTSIDE
        written = {key for _, _, key in recorder.writes[writes:]}
        for name, buffer in before.items():
            if recorder.key_of(buffer) in written or block.get_buffer(name) is not buffer:
                self.buffers[number][name] = buffer.numel() * buffer.element_size()
        return output

    def _numbers(self, tree: Any) -> tuple[int, ...]:
        numbers = map(self.recorder.number_of, tensors_in(tree))
        return tuple(sorted({number for number in numbers if number is not None}))

    @contextmanager
    def _watching_backward(self, loss: Tensor) -> Iterator[None]:
        recorder = self.recorder

        def accumulated(leaf: Tensor) -> None:
            for number in self._numbers(leaf.grad):
                self.gradients[number] = recorder.mark("a gradient is ready") + 1
            leaf.grad = None

        recorder.modules[:] = ["the backward pass"]
        with ExitStack() as stack:
            for node in graph_of(loss):
                stack.enter_context(
                    node.register_prehook(lambda _: setattr(recorder, "is_summing", False))
                )
                stack.enter_context(
                    node.register_hook(lambda *_: setattr(recorder, "is_summing", True))
                )
                if (leaf := getattr(node, "variable", None)) is not None:
                    stack.callback(setattr, leaf, "grad", leaf.grad)  # The loss may have its own.
                    stack.enter_context(leaf.register_post_accumulate_grad_hook(accumulated))
                    leaf.grad = None
            yield

    def record(self, notes: list[str]) -> Record:
        recorder, end = self.recorder, self.end
        moments, tensors = recorder.moments, recorder.tensors
        born = [tensor.born for tensor in tensors]
        dies = [end if tensor.dies == NEVER else min(tensor.dies, end) for tensor in tensors]
        for total, first in recorder.sums:
            if dies[first] == born[total] + 1 and tensors[first].size == tensors[total].size:
                dies[first] = born[total]
        # A policy's cache refuses a result that is changed later, and a checkpoint such an input.
        barred: set[int] = set()
        for moment, _, key in (
            write for write in recorder.writes if write[0] < self.backward_start
        ):
            if isinstance(key, int):
                moments[born[key]].is_savable = False
            calls = zip(recorder.calls, self.input_keys, strict=True)
            barred |= {call.block for call, keys in calls if key in keys and call.start < moment}
        useful = {call.block for call in recorder.calls if call.replay != NEVER} - barred
        saves = [save for save in recorder.saves if save.tensor != NEVER]
        random_state = torch.get_rng_state().numel() if self.kernels == "cpu" else 0
        resident, owner, width, trains = zip(*self.residents, strict=True)

        def column(name: str, rows: list[Any] = moments) -> Any:
            return np.array([getattr(row, name) for row in rows], np.int64)

        structure = Structure(
            device=self.kernels,
            autocast=autocast_of(self.home),
            digest=digest_of(self.model),
            blocks=tuple(
                Block(
                    path, n in useful, tuple(buffers), tuple((k, len(s)) for k, s in shapes.items())
                )
                for n, (path, buffers, shapes) in enumerate(
                    zip(self.paths, self.buffers, self.shapes, strict=True)
                )
            ),
            calls=tuple(
                Call(c.block, c.start, c.stop, c.end, c.replay, c.inputs) for c in recorder.calls
            ),
            modules=tuple(moment.module for moment in moments),
            ops=tuple(moment.op for moment in moments),
            dispatches=column("dispatches"),
            is_savable=column("is_savable") > 0,
            backward_start=self.backward_start,
            born=np.array(born, np.int64),
            dies=np.array(dies, np.int64),
            saved=column("tensor", saves),
            saver=column("call", saves),
            released=np.array(
                [end if s.released == NEVER else s.released for s in saves], np.int64
            ),
            gradients=np.array(list(self.gradients), np.int64),
            accumulated=np.array(list(self.gradients.values()), np.int64),
            outputs=np.array(self.outputs, np.int64),
            resident_block=np.array(owner, np.int64),
            resident_width=np.array(width, np.int64),
            resident_trains=np.array(trains, np.bool_),
        )
        sizes = Sizes(
            column("size", tensors),
            column("flops"),
            column("moved"),
            column("drawn"),
            column("workspace"),
            resident=np.array(resident, np.int64),
            overhead=np.array(
                [random_state + 2 * sum(own.values()) for own in self.buffers], np.int64
            ),
            dimensions=np.array(
                [n for own in self.shapes for shape in own.values() for n in shape], np.int64
            ),
        )
        return Record(structure, sizes, class_name(self.model), tuple(notes))


def _with_padding(kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers drops a mask that hides nothing. A later, padded batch needs more memory."""
    padded = dict(kwargs)
    for name, mask in kwargs.items():
        if name.endswith("attention_mask") and isinstance(mask, Tensor) and mask.ndim == 2:
            padded[name] = torch.ones_like(mask, device="cpu") if mask.is_meta else mask.clone()
            if mask.shape[1] > 1:
                padded[name][0, -1] = 0
    return padded


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
        "torch.distributed"
    )


def _refill(table: dict[int, Any], entries: dict[int, Any]) -> None:
    table.clear()
    table.update(entries)
