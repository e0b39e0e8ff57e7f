"""Whatever goes wrong, the user's model stays whole."""

import copy
import gc
import itertools
import json
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest

from tests.support import needs_compiler

pytest.importorskip("torch")

import torch
from torch import nn

import knaplab
import knaplab.pytorch as kt
from knaplab import InvalidProblem
from knaplab.peak.checkpoints.plan import read_plan
from knaplab.peak.checkpoints.trace import ON_DATA
from knaplab.pytorch import stand_ins
from knaplab.pytorch.small_models import build
from tests.pytorch.training import assert_trains_alike, peak, perceptron, planned_midway

SAMPLE = Path(__file__).parents[2] / "peak/checkpoints/samples/sample_plan_2.json"


def interrupted_at(line, files, interrupt, run):
    """Interrupt a call at its nth line in some files. Return whether it got there, and raised."""
    lines = itertools.count()

    def tracer(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and next(lines) == line:
            interrupt()
        return tracer

    sys.settrace(tracer)
    try:
        run()
    except KeyboardInterrupt:
        return True, True
    finally:
        sys.settrace(None)
    return next(lines) > line, False


def test_no_exception_at_any_line_of_the_swap_loses_a_weight():
    def interrupt():
        raise KeyboardInterrupt

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    before = dict(model.state_dict(keep_vars=True))
    for line in itertools.count():
        arrived, _ = interrupted_at(
            line,
            ("stand_ins.py", "snapshot.py", "attributes.py"),
            interrupt,
            lambda: stand_ins.replaced(model, (), lambda t: t.to("meta"), lambda _: None),
        )
        after = model.state_dict(keep_vars=True)
        assert list(after) == list(before)
        assert all(after[name] is before[name] for name in before)
        if not arrived:
            break
    assert line > 300


def test_ctrl_c_is_never_swallowed_and_leaves_the_model_whole():
    model, batch = perceptron(2, width=16)
    plan, plain = planned_midway(model, batch)
    files = ("stand_ins.py", "snapshot.py", "traced_pass.py", "recorder.py", "applying.py")
    files += ("guard/__init__.py", "attributes.py")
    default = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for line in itertools.count(0, 97):
            arrived, raised = interrupted_at(
                line,
                files,
                lambda: signal.raise_signal(signal.SIGINT),
                lambda: kt.checkpoint(model, batch, peak=plan.limit),
            )
            assert raised == arrived
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert_trains_alike(model, plain, batch)
            if not arrived:
                break
    finally:
        signal.signal(signal.SIGINT, default)
    assert line > 5000
    assert peak(model, batch) <= plan.limit


@pytest.mark.parametrize("reads_data", [False, True])
def test_another_thread_never_sees_a_stand_in(reads_data):
    model = nn.Sequential(*perceptron(2)[0], nn.BatchNorm1d(64))
    real, seen = model.state_dict(keep_vars=True), []

    def look():
        now = model.state_dict(keep_vars=True)
        is_real = all(now[name] is real[name] for name in real)
        seen.append(is_real and model[0][0].weight is real["0.0.weight"])

    def loss(output):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        look()
        return output.sum() * (output.sum().item() if reads_data else 1)

    kt.checkpoint(model, torch.randn(512, 64), peak="min", loss=loss)
    assert seen[-2:] == [True, False]
    assert all(seen[::2])
    assert all(type(module._parameters) is dict for module in model.modules())


def test_a_trace_on_data_undoes_what_the_model_writes():
    outside = torch.zeros(())

    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.seen = nn.Embedding(50, 64, max_norm=1), {"ids": []}

        def forward(self, ids):
            self.seen["ids"].append(ids)
            outside.add_(1)
            rows = self.table(ids)
            return rows if rows.sum().isfinite() else None

    model = Writes()
    weights = copy.deepcopy(model.state_dict())
    assert ON_DATA in kt.checkpoint(model, torch.arange(50), peak="min").notes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.seen, outside) == ({"ids": []}, 0)


@pytest.mark.parametrize("way", ["checkpoint", pytest.param("capture", marks=needs_compiler)])
def test_a_kernel_that_reads_addresses_gets_only_real_tensors(way):
    addresses = []

    class Kernel(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = perceptron(2)[0]

        def forward(self, hidden):
            hidden = self.blocks(hidden)
            launch(hidden)
            return hidden.tanh()

    launch = torch.compiler.disable(lambda tensor: addresses.append(tensor.data_ptr()))
    model, batch = Kernel(), torch.randn(512, 64)
    kt.checkpoint(model, batch, peak="min") if way == "checkpoint" else kt.capture(model, batch)
    assert addresses
    assert all(addresses)
    with torch.device("meta"), pytest.raises(InvalidProblem, match="reads its address"):
        kt.checkpoint(Kernel(), torch.randn(512, 64), peak="min")


@pytest.mark.parametrize("when", ["before", "after"])
def test_hugging_faces_own_checkpointing_comes_back(when):
    model, batch = build("Llama", width=64, batch=2, tokens=96, layers=4)
    theirs = copy.deepcopy(model)
    theirs.activation_checkpointing_enable()
    if when == "before":
        model.activation_checkpointing_enable()
    with pytest.warns(UserWarning, match="this plan replaces it"):
        plan, _ = planned_midway(model, batch)
        if when == "after":
            model.activation_checkpointing_enable()
        assert peak(model, batch) == pytest.approx(plan.peak, rel=0.02)
    kt.apply(model, None)
    assert model.is_activation_checkpointing
    assert peak(model, batch) == peak(theirs, batch) < 0.9 * plan.peak


def test_a_stored_plan_of_version_2(tmp_path):
    model, batch = perceptron()
    plan = kt.apply(model, SAMPLE)
    assert plan.signature.shapes == {"input": (512, 64)}
    assert plan.signature.loop.passes == 2
    with warnings.catch_warnings(action="error"):
        assert kt.measure_peak(lambda: [model(batch), model(batch)]) <= plan.limit
    knaplab.write(plan, tmp_path / "again.json")
    upgraded = json.loads(SAMPLE.read_text()) | {"version": 4, "chunks": None, "tiles": []}
    del upgraded["signature"]["load"]
    upgraded["signature"]["inputs"] = {}
    assert json.loads((tmp_path / "again.json").read_text()) == upgraded


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("limit", -5, "zero or more"),
        ("limit", 0, "must be positive"),
        ("limit", 5000, "over the limit"),
        ("shards", 0, "must be positive"),
        ("kernels", "tpu", "not .cpu. or"),
        ("offload", 4, "unknown field 'offload'"),
        ("blocks.1.tiles", 4, "unknown field 'tiles'"),
        ("blocks.1.path", "", "empty path"),
        ("blocks.1.path", "0", "listed twice"),
        ("blocks.1.path", "0.0", "inside another"),
        ("blocks.1.saved", ["addmm"], "module:operator"),
        ("blocks.1.shapes", {"0": [-1]}, "zero or more"),
        ("signature.loop.passes", 0, "must be positive"),
        ("signature.settings", None, "is missing"),
        ("blocks.1.buffers", ["running_mean"], "no such buffer"),
        ("blocks.1.buffers", ["0"], "no such buffer"),
        ("blocks.1.saved", ["gate:addmm"], "no such module"),
    ],
)
def test_an_edited_plan_is_refused_before_the_model_changes(field, value, message, tmp_path):
    document = owner = json.loads(SAMPLE.read_text())
    *path, last = field.split(".")
    for key in path:
        owner = owner[int(key) if key.isdigit() else key]
    owner[last] = value
    (file := tmp_path / "plan.json").write_text(json.dumps(document))
    model, _ = perceptron()
    with pytest.raises(InvalidProblem, match=message):
        kt.apply(model, file) if "no such" in message else read_plan(file)
    assert not any("forward" in vars(module) for module in model.modules())


def test_ctrl_c_inside_a_finalizer_still_ends_a_trace():
    class Interrupts:
        def __del__(self):  # Python drops what is raised here.
            signal.raise_signal(signal.SIGINT)

    model, batch = perceptron(2, width=16)
    model[0].register_forward_pre_hook(lambda *_: Interrupts() and None)
    default = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kt.checkpoint(model, batch, peak="min")
    finally:
        signal.signal(signal.SIGINT, default)


def test_a_trace_leaves_nothing_in_a_logging_hook():
    model, batch = perceptron(2)
    sums, seen = {"total": 0}, []

    def hook(_, __, output):
        sums["total"] = sums["total"] + output.detach().sum()
        seen.append(output.detach())

    model[0][0].register_forward_hook(hook)
    kt.checkpoint(model, batch, peak="min")
    assert (sums, seen) == ({"total": 0}, [])
    model(batch)
    assert sums["total"] == seen[0].sum()


def test_a_plan_comes_off_a_merged_model_and_a_copied_block():
    import peft

    model, batch = build("Llama", 64, 2, 32, 2)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    kt.checkpoint(wrapped, batch, peak="min")
    merged = wrapped.merge_and_unload()
    merged.model.layers.append(copy.deepcopy(merged.model.layers[0]))
    kt.apply(merged, None)
    assert not any("forward" in vars(module) for module in merged.modules())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_planning_leaves_the_garbage_collector_as_it_was(is_frozen):
    model, batch = perceptron()
    gc.freeze() if is_frozen else gc.unfreeze()
    try:
        with pytest.raises(knaplab.OutOfMemory):
            kt.checkpoint(model, batch, peak="10 kB")
        assert bool(gc.get_freeze_count()) == is_frozen
    finally:
        gc.unfreeze()
