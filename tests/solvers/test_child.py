"""The one wait on a child process."""

import os
import signal
import time
from contextlib import closing
from threading import Event

import pytest

from knaplab.experiments import worker
from knaplab.solvers.support import child
from knaplab.solvers.support.child import Child, ChildLimits
from tests.support import call


def wait_for(job, limits, watch=lambda *_: None):
    with closing(Child(call)) as process:
        process.send(job)
        return process.wait(limits, watch)


def test_messages_go_to_the_watcher_and_the_answer_is_returned():
    seen = []
    assert wait_for("send(0.5) or 7", ChildLimits(), lambda sent, _: seen.append(sent)) == 7
    assert list(filter(None, seen)) == [0.5]


@pytest.mark.parametrize(
    ("job", "failure"),
    [
        ("1 / 0", child.ChildFailed),
        ("bytes(2**60)", child.OverCap),
        ("__import__('os')._exit(3)", child.ChildEnded),
    ],
)
def test_each_failure_has_its_own_error(job, failure):
    with pytest.raises(child.ChildFailed) as raised:
        wait_for(job, ChildLimits())
    assert raised.type is failure


@pytest.mark.parametrize(
    ("limit", "failure"),
    [("deadline", child.Overdue), ("cap", child.OverCap), ("cancel", child.Stopped)],
)
def test_a_flood_of_messages_cannot_hide_a_limit(limit, failure):
    limits, cancel = ChildLimits(), Event()
    cancel.set()

    def tighten(message, size):
        if message:
            time.sleep(0.05)
            setattr(limits, limit, cancel if limit == "cancel" else 0)

    with pytest.raises(failure):
        wait_for("[send(1.0) for _ in range(50)]", limits, tighten)


def test_ctrl_c_does_not_reach_a_child_that_is_still_starting():
    default = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = Child(worker.handle, keep_output=True)
    signal.signal(signal.SIGINT, default)
    process.send("no job")
    with closing(process), pytest.raises(child.ChildFailed, match="AttributeError"):
        process.wait(ChildLimits(), lambda *_: os.kill(process.pid, signal.SIGINT))
    assert process.output.read() == b""
