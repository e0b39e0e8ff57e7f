import pytest

from knaplab import InvalidProblem
from knaplab.formats import instance_names, loads

ORTEGA = "3 10\n9 6\n11 5\n13 4"
KPLIB = "\n3\n10\n\n9 6\n11 5\n13 4\n"
JOOKEN = "3\n0 9 6\n1 11 5\n2 13 4\n10\n"
PISINGER = "first\nn 3\nc 10\nz 24\ntime 0.00\n1,9,6,0\n2,11,5,1\n3,13,4,1\n-----\n\n"
TWO = PISINGER + "second\nn 1\nc 7\nz 2\ntime 0.00\n1,2,3,1\n-----"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("text", [ORTEGA, ORTEGA + "\n0 1 1 \n", KPLIB, JOOKEN, PISINGER])
def test_each_layout(text, line_end):
    data = text.replace("\n", line_end).encode()
    problem = loads(data)
    assert problem.runtime.tolist() == [9, 11, 13]
    assert problem.memory.tolist() == [6, 5, 4]
    assert problem.budget == 10
    assert instance_names(data) == ()


def test_decimals():
    problem = loads(b"1 2.5\n0.125 1.250\n")
    assert (problem.runtime[0], problem.memory[0], problem.budget) == (0.125, 1.25, 2.5)


def test_published_answers_are_not_dropped_in_silence():
    assert "plan on line 5" in loads(f"{ORTEGA}\n0 1 1".encode()).about["notes"]
    assert loads(PISINGER.encode()).about["published optimum"] == "24 at budget 10"


@pytest.mark.parametrize("instance", ["second", "2", 2])
def test_an_instance_is_picked_by_name_or_position(instance):
    assert instance_names(TWO.encode()) == ("first", "second")
    problem = loads(TWO.encode(), instance=instance)
    assert (problem.title, problem.budget, problem.memory.tolist()) == ("second", 7, [3])


@pytest.mark.parametrize("instance", [None, "third", 0, 3])
def test_a_missing_choice_lists_the_instances(instance):
    with pytest.raises(InvalidProblem, match=r"holds 2 problems.*'first', 'second'"):
        loads(TWO.encode(), instance=instance)


def test_a_fault_in_a_later_instance_has_its_line_in_the_file():
    with pytest.raises(InvalidProblem, match=r"Line 16, column 3 \(weight\): '\?'"):
        loads(TWO.replace("1,2,3,1", "1,2,?,1").encode(), instance="second")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ORTEGA[:-5], "Line 1 promises 3 items, but the file ends after 2"),
        (ORTEGA[:-2], "Line 4: expected `profit weight` for item 3 of 3"),
        (ORTEGA + "\n7 7", "Line 5: '7 7' comes after the last item"),
        (ORTEGA.replace("5", "-5"), r"Line 3, column 2 \(weight\): '-5' is negative"),
        ("2.5 10\n1 2\n", "Line 1: '2.5' is not a count.*header"),
        ("1 -4\n1 2\n", "Line 1: the capacity is -4"),
        (KPLIB + "7 7\n", "Line 8: '7 7' comes after"),
        (JOOKEN[:-3], "ends before its capacity"),
        ("2" + JOOKEN[1:], "Line 4: '2 13 4' comes after"),
        (PISINGER.replace("n 3", "n 4"), "Line 9: expected `index,profit,weight,chosen`"),
        (PISINGER.replace("n 3", "n 2"), "Line 8: '3,13,4,1' comes after"),
        (PISINGER.replace("c 10\n", ""), "Line 1: 'first' needs an `n` and a `c` line"),
    ],
)
def test_faults(text, message):
    with pytest.raises(InvalidProblem, match=message):
        loads(text.encode())
