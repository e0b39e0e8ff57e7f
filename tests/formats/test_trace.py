"""The sample log is from torch 2.13.0, cut down to the records and nodes that are read."""

import json
from pathlib import Path

import pytest

from knaplab import InvalidProblem
from knaplab.formats import dumps, instance_names, loads

LOG = (Path(__file__).with_name("samples") / "torch_trace.log").read_bytes()
ARTIFACT = json.loads(LOG.splitlines()[5])


def artifact(without=(), **changes):
    fields = {key: value for key, value in ARTIFACT.items() if not key.startswith(without)}
    return json.dumps(fields | changes, indent=1).encode()


@pytest.mark.parametrize("data", [LOG, LOG.replace(b"\n", b"\r\n"), artifact()], ids=len)
def test_the_knapsack_is_the_one_that_pytorch_solved(data):
    problem = loads(data, instance=1)
    assert problem.memory.tolist() == [20480] * 3 + [16384] * 3 + [8192] * 2
    assert problem.runtime.tolist() == [1] * 3 + [262144] * 5
    assert problem.memory / problem.full_memory == pytest.approx(
        ARTIFACT["Knapsack Input Memories"]
    )
    assert problem.budget == problem.with_budget("30%").budget == 35289
    assert (problem.names[4], problem.ops[4]) == ("addmm_2", "aten.addmm.default")
    assert (problem.random, problem.runtime_unit) == ((0, 1, 2), "FLOPs")
    assert problem.about["PyTorch's saved items"] == "3 6 7"


def test_each_graph_of_a_log_is_an_instance():
    assert instance_names(LOG) == ("graph 0/0", "graph 1/0")
    second = loads(LOG, instance="graph 1/0")
    assert (len(second), second.about["torch"]) == (6, "2.13.0+cpu")
    ranked = LOG.replace(b'"frame_id"', b'"rank": 3, "frame_id"')
    assert instance_names(ranked * 2)[1:3] == ("rank 3 graph 1/0", "rank 3 graph 0/0 (3)")


def test_no_path_or_stack_trace_is_kept():
    log = LOG.replace(b"aten.addmm.default", b"<Op from '/home/ada/ops.py'>")
    assert b"/home/ada/train.py" in log
    written = dumps(loads(log, name="/home/ada/trace.log", instance=1), "json")
    assert b"ada" not in written and b".py" not in written


def test_an_artifact_without_the_span_gets_it_from_the_sizes():
    assert loads(artifact(("Min Act", "Max Act"))).full_memory == 117632


def test_an_artifact_without_bytes_or_budget_is_read_as_shares():
    problem = loads(artifact(("Absolute", "Memory Budget")), budget="25%")
    assert problem.memory.tolist() == ARTIFACT["Knapsack Input Memories"]
    assert problem.budget == 0.25
    assert "shares, not bytes" in problem.about["notes"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LOG[:-200], "min_cut_information of graph 1/0, from line 8: Line 8, .*cut short"),
        (b"\n".join(LOG.splitlines()[:4]), "no min_cut_information.*AOT_PARTITIONER_DEBUG=1"),
        (artifact(("Knapsack Input Runtimes",)), 'no list "Knapsack Input Runtimes"'),
        (artifact(**{"Absolute Memories": [1]}), "runtime has 8 entries but memory has 1"),
        (artifact(**{"Memory Budget": "low"}), "\"Memory Budget\" is 'low'"),
        (artifact(**{"Max Activation Size (GB)": float("nan")}), "is nan"),
        (artifact(**{"Knapsack Saved Nodes": [8]}), "Knapsack Saved Nodes holds 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults(data, message):
    with pytest.raises(InvalidProblem, match=message):
        loads(data, instance=2 if b"frame_id" in data else None)
