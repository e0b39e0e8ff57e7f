"""Run one forward and backward pass on stand-in tensors, and turn it into a `Trace`."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.trace import (
    OUTSIDE,
    Block,
    Call,
    InputSizes,
    Sizes,
    Structure,
    Trace,
    largest_of,
)
from knaplab.pytorch import gpu, huggingface, stand_ins
from knaplab.pytorch.measuring import graph_of
from knaplab.pytorch.private.eager import (
    compiled_in,
    hook_tables,
    next_node_number,
    sharding_of,
    tensors_held_by,
    tensors_in,
)
from knaplab.pytorch.private.shape_only import ShapeOnly, TensorLayout, layout_of
from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.block_inputs import is_copied, no_autocast_cache, reparametrized
from knaplab.pytorch.runtime.patch import OwnHook, Patch, holds_cache, skip_caches
from knaplab.pytorch.runtime.pieces import Pieces
from knaplab.pytorch.runtime.recompute import saves_unfinished
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import class_name
from knaplab.pytorch.trace.meta_ops import FEW_ELEMENTS, MetaOps
from knaplab.pytorch.trace.module_inputs import InputCounter, count_results
from knaplab.pytorch.trace.recorder import NEVER, Draws, OpenCall, Recorder
from knaplab.pytorch.trace.signing import autocast_of, digest_of, shapes_in

Prepare = Callable[[Draws], Collection[str]]
_SETTING_STANCE = threading.Lock()  # It is global, so only one thread may set and restore it.


class TracedPass:
    """One pass, which runs as this is constructed.

    ``prepare`` may patch the model for the pass. It returns the paths of any blocks to leave out.
    Without ``shapes``, every operator really runs.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        paths: list[str],
        home: torch.device,
        prepare: Prepare,
        draws: Draws,
        *,
        shapes: MetaOps | None,
    ) -> None:
        self.model, self.paths, self.home, self.draws = model, paths, home, draws
        self.kernels = "cuda" if batch.as_gpu else gpu.kernels_on(home)
        self.is_shape_only = shapes is not None and shapes.most_real is None
        self.recorder = Recorder(shapes, draws, self.kernels, logs_values=batch.logs_values)
        self.shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in paths]
        self.buffers: list[dict[str, None]] = [{} for _ in paths]
        self.returned: dict[str, int | None] = {}  # The length of each block's tuple, if any.
        self.overheads = [0] * len(paths)
        self.inputs: InputSizes = {}
        self._counter: InputCounter | None = None
        self._nodes = range(0)  # Of the model's last call.
        self.input_keys: list[set[Any]] = []
        self.gradients: dict[int, int] = {}
        self._zeros: dict[TensorLayout, Tensor] = {}
        self.autocast = autocast_of(home.type)
        self.dtype = sharding_of(list(model.modules())).dtype
        self.residents = self._residents(batch)
        self.prepare = prepare
        models, inputs = nn.ModuleList([model, *batch.others]), batch.worst_case()
        run = partial(self._run, batch)
        on_stand_ins = partial(stand_ins.replaced, models, inputs, self._stand_in, run)
        batch.undoing(partial(stand_ins.in_this_thread_only, models, on_stand_ins))
        self._zeros.clear()

    def _run(self, batch: Batch, inputs: Any) -> None:
        recorder, get_rng_state = self.recorder, torch.get_rng_state
        for model in (self.model, *batch.others):
            _remove_fsdps_hooks(model)
        self._instrument(batch.keeps_mode)
        torch.clear_autocast_cache()
        with ExitStack() as stack:
            stack.callback(recorder.undo_writes)
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(torch.enable_grad())
            # Dynamo would never again compile a function that it meets under our dispatch mode.
            if _SETTING_STANCE.acquire(blocking=False):
                stack.callback(_SETTING_STANCE.release)
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.draws.pinning_python())
            # The model's own checkpoints keep such a state, which no operator makes.
            stack.enter_context(patch("torch.get_rng_state", lambda: get_rng_state().clone()))
            stack.callback(self._stop_counting)
            stack.enter_context(self._sampling_pieces())
            stack.enter_context(recorder.allowing_transforms())
            stack.enter_context(
                nullcontext() if self.is_shape_only else recorder.watching_addresses()
            )
            stack.enter_context(recorder)
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack)
            )
            stack.enter_context(batch.as_gpu or nullcontext())
            batch = replace(batch, args=inputs[0], kwargs=inputs[1])
            _outputs, loss = batch.forward(self.model)
            self.inputs |= count_results([loss], self._nodes, with_loss=batch.has_own_loss)
            torch.clear_autocast_cache()
            recorder.backward_start = recorder.mark("the backward pass begins")
            with torch.autocast(self.home.type, enabled=False), self._watching_backward(loss):
                loss.backward()
            self.end = recorder.mark("the step ends") + 1

    @contextmanager
    def _sampling_pieces(self) -> Iterator[None]:
        """Of chunks or tiles without data, run three. The second stands for all but the ends."""
        spans_of, thread = Pieces.spans, threading.get_ident()

        def sampled(pieces: Pieces, matrix: Tensor) -> Iterator[slice]:
            spans = list(spans_of(pieces, matrix))
            is_ours = self.is_shape_only and threading.get_ident() == thread
            if not (is_ours and isinstance(matrix, ShapeOnly) and len(spans) > 3):
                yield from spans
                return
            yield spans[0]
            self.recorder.repeats = len(spans) - 2
            yield spans[1]
            self.recorder.repeats = 1
            yield spans[-1]

        with patch.object(Pieces, "spans", sampled):
            yield

    def _stand_in(self, tensor: Tensor) -> Tensor:
        is_parameter, is_sharded = isinstance(tensor, nn.Parameter), hasattr(tensor, "to_local")
        dtype = self.dtype if self.dtype and is_parameter else tensor.dtype
        device = self.home if tensor.is_meta else tensor.device
        layout = layout_of(tensor)._replace(offset=0, dtype=dtype, device=device)
        is_small = not tensor.is_floating_point() or tensor.numel() <= FEW_ELEMENTS
        made: Tensor
        if self.is_shape_only and (
            is_parameter or not is_small or (tensor.is_meta and tensor.is_floating_point())
        ):
            made = ShapeOnly(layout)
            made._is_param = is_parameter
        elif is_sharded:
            made = self._shared_zeros(layout)
        elif tensor.is_meta:
            made = layout.zeros()
        else:
            made = tensor.detach() if is_parameter else tensor.detach().clone()
        if is_parameter and not isinstance(made, ShapeOnly):
            made = nn.Parameter(made, False)
        huggingface.copy_quantisation(tensor, made)
        return made.requires_grad_(tensor.requires_grad)

    def _shared_zeros(self, layout: TensorLayout) -> Tensor:
        """Zeros that all weights of one layout share, as a sharded model may not fit one device."""
        if layout not in self._zeros:
            self._zeros[layout] = layout.zeros()
        return self._zeros[layout].detach()

    def _residents(self, batch: Batch) -> list[tuple[int, int, int, bool]]:
        """For each tensor that exists before the step: bytes, block, element size and training."""
        owners = {
            tensor: number
            for number, block in enumerate(map(self.model.get_submodule, self.paths))
            for tensor in (*block.parameters(), *block.buffers())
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
        rows += [(t.numel() * t.element_size(), owners.get(t, OUTSIDE), 0, False) for t in others]
        more = batch.other_bytes + huggingface.quantisation_bytes(self.model)
        return rows + [(more, OUTSIDE, 0, False)] * bool(more)

    def _instrument(self, keeps_mode: bool) -> None:
        """Hook and patch the model for the pass. `stand_ins.replaced` undoes all of that."""
        model, modules = self.model, self.recorder.modules
        if not (model.training or keeps_mode):
            model.train()
        for path, module in model.named_modules():
            module.register_forward_pre_hook(OwnHook(lambda path, *_: modules.append(path), path))
            module.register_forward_hook(OwnHook(lambda *_: modules.__delitem__(-1)))
        huggingface.switch_own_checkpointing(
            huggingface.own_checkpointing(model.modules()), on=False
        )
        skip_caches(model)
        model.register_forward_pre_hook(OwnHook(self._start_counting))
        model.register_forward_hook(OwnHook(self._stop_counting))
        left_alone = self.prepare(self.draws)
        for number, path in enumerate(self.paths):
            if path not in left_alone:
                Patch(model.get_submodule(path), partial(self._call, number))

    def _start_counting(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._counter = InputCounter(
                dict(self.model.named_modules()), lambda: self.recorder.repeats
            )
            self._nodes = range(next_node_number(), 0)

    def _stop_counting(self, *_: Any) -> None:
        if self._counter:
            self._nodes = range(self._nodes.start, next_node_number())
            self.inputs, self._counter = largest_of(self.inputs, self._counter.stop()), None

    def _call(
        self, number: int, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        is_nested, is_backward = recorder.call != OUTSIDE, recorder.backward_start != NEVER
        if is_nested or is_backward or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if holds_cache(args, kwargs):
            raise InvalidProblem(
                f"The block {self.paths[number]!r} is given a key-value cache, which recomputing "
                "would write twice. Leave the cache out of the batch, or set use_cache=False. "
                "Prefix tuning always makes one, so it cannot be checkpointed."
            )
        for name, shape in shapes_in(args, kwargs).items():
            known = self.shapes[number].get(name, shape)
            self.shapes[number][name] = tuple(map(max, known, shape))
        if not recorder.calls:
            self.autocast = autocast_of(self.home.type)
        start, writes = recorder.mark("a block begins"), len(recorder.writes)
        before, given = self._attributes(block), tensors_held_by((args, kwargs))
        sources = {tensor.grad_fn for tensor in given}
        recorder.call = len(recorder.calls)
        recorder.calls.append(call := OpenCall(number, start, start, self._numbers(given)))
        self.input_keys.append(set(map(recorder.key_of, given)))
        with no_autocast_cache():
            output = forward(*args, **kwargs)
        call.end, recorder.call = len(recorder.operations), OUTSIDE
        self.returned[self.paths[number]] = len(output) if isinstance(output, tuple) else None
        returned = tensors_held_by(output)
        self._reached(call, "returned", {tensor.grad_fn for tensor in returned})
        self._reached(call, "left", sources)
        if saves_unfinished(returned, sources):
            call.stop = call.end
        self._count_kept(number, before, self._attributes(block), recorder.writes[writes:])
        return output

    def _reached(self, call: OpenCall, name: str, nodes: set[Any]) -> None:
        """Set a field of a call to the operation at which the first of some nodes runs."""
        operations = self.recorder.operations

        def note(_: object) -> None:
            if getattr(call, name) == NEVER:
                setattr(call, name, len(operations))

        for node in nodes - {None}:
            node.register_prehook(note)

    def _attributes(self, block: nn.Module) -> dict[str, Tensor]:
        own = Attributes(block.named_modules())
        tensors, unchanged = own.tensors.values(), reparametrized(own)
        return {n: t for n, t in tensors if t.layout == torch.strided and id(t) not in unchanged}

    def _count_kept(
        self, number: int, before: dict[str, Tensor], after: dict[str, Tensor], writes: list[Any]
    ) -> None:
        """Count what a checkpoint keeps of a block's own tensors: copies, and replaced ones."""
        written, buffers = {key for _, _, key in writes}, self.buffers[number]
        buffers |= {name: None for name, t in before.items() if self.recorder.key_of(t) in written}
        copies = sum(t.nbytes for name, t in before.items() if is_copied(name, t, buffers))
        replaced = sum(t.nbytes for name, t in after.items() if before.get(name) is not t)
        self.overheads[number] = max(self.overheads[number], 2 * copies + replaced)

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

    def trace(self, notes: list[str]) -> Trace:
        recorder, start, end = self.recorder, self.recorder.backward_start, self.end
        operations, tensors = recorder.operations, recorder.tensors
        born = [tensor.born for tensor in tensors]
        dies = [end if tensor.dies == NEVER else min(tensor.dies, end) for tensor in tensors]
        for total, first in recorder.sums:
            if dies[first] == born[total] + 1 and tensors[first].size == tensors[total].size:
                dies[first] = born[total]
        # A result that is written to later cannot be saved, and such an input bars a checkpoint.
        barred = {call.block for call in recorder.calls if call.is_used_early}
        for operation, _, key in (write for write in recorder.writes if write[0] < start):
            if isinstance(key, int):
                operations[born[key]].is_savable = False
            calls = zip(recorder.calls, self.input_keys, strict=True)
            barred |= {call.block for call, keys in calls if key in keys and call.start < operation}
        # A block whose result is not used still saves tensors, and costs nothing to checkpoint.
        savers = {save.call for save in recorder.saves} - {OUTSIDE}
        useful = {recorder.calls[number].block for number in savers} - barred
        saves = [save for save in recorder.saves if save.tensor != NEVER]
        random_state = torch.get_rng_state().numel() if self.kernels == "cpu" else 0
        resident, owner, width, trains = zip(*self.residents, strict=True)

        # Compiled code runs no hooks, so a selective checkpoint cannot follow its modules.
        compiled = tuple(f"{path}." for path in compiled_in(self.model) if path not in self.paths)
        is_compiled = [f"{operation.module}.".startswith(compiled) for operation in operations]

        def column(name: str, rows: list[Any] = operations) -> Any:
            return np.array([getattr(row, name) for row in rows], np.int64)

        structure = Structure(
            device=self.kernels,
            autocast=self.autocast,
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
            modules=tuple(operation.module for operation in operations),
            ops=tuple(operation.op for operation in operations),
            dispatches=column("dispatches"),
            is_savable=(column("is_savable") > 0) & ~np.array(is_compiled, np.bool_),
            backward_start=start,
            born=np.array(born, np.int64),
            dies=np.array(dies, np.int64),
            saved=column("tensor", saves),
            saver=column("call", saves),
            released=np.array(
                [end if s.released == NEVER else s.released for s in saves], np.int64
            ),
            gradients=np.array(list(self.gradients), np.int64),
            accumulated=np.array(list(self.gradients.values()), np.int64),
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
            overhead=random_state + np.array(self.overheads, np.int64),
            dimensions=np.array(
                [n for own in self.shapes for shape in own.values() for n in shape], np.int64
            ),
        )
        return Trace(structure, sizes, class_name(self.model), tuple(notes), self.inputs)


def _remove_fsdps_hooks(model: nn.Module) -> None:
    """Remove FSDP2's hooks, which would gather weights that are not there."""
    for table in (table for module in model.modules() for table in hook_tables(module)):
        for key in [key for key, hook in table.items() if _is_fsdps(hook)]:
            del table[key]


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
        "torch.distributed"
    )
