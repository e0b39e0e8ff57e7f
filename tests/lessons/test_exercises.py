"""Do each exercise as a student would, with the lesson's own cells and the calls that it quotes."""

import json
import re
import time
from fractions import Fraction
from itertools import product
from pathlib import Path

import ipywidgets as widgets
import matplotlib as mpl
import numpy as np
import pytest

import knaplab
from knaplab.ui import TradeoffPanel
from tests.support import needs_compiler
from tests.ui.panels import page

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(non-interactive|figures)")]
FOLDER = Path(__file__).parents[2] / "notebooks"


class Lesson:
    """A notebook's cells, which run in one namespace."""

    def __init__(self, number):
        mpl.use("Agg")
        cells = json.loads(next(FOLDER.glob(f"{number}_*")).read_text("utf-8"))["cells"]
        self.code = ["".join(each["source"]) for each in cells if each["cell_type"] == "code"]
        self.exercises = "".join(cells[-1]["source"]).partition("## Exercises")[2]
        self.names = {"__name__": "__main__"}

    def run(self, *parts, edit=("", "")):
        """Run the first cell with each of these parts. A check at its end becomes ``shown``."""
        for part in parts:
            cell = next(each for each in self.code if part in each)
            assert edit[0] in cell
            head, _, last = cell.replace(*edit).rpartition("\n")
            if last.startswith("knaplab.check("):
                exec(head, self.names)
                self.shown = eval(last, self.names)
            else:
                exec(f"{head}\n{last}", self.names)

    def quoted(self, start, **names):
        """Evaluate the code that an exercise quotes."""
        code = re.search(rf"`({re.escape(start)}[^`]*)`", self.exercises)[1]
        self.names |= names
        return eval(code, self.names)


def test_the_race():
    def every_plan(problem):
        plans = product([0, 1], repeat=len(problem))
        fitting = (plan for plan in plans if problem.memory @ plan <= problem.budget)
        return np.array(max(fitting, key=lambda plan: problem.runtime @ plan), bool)

    lesson = Lesson("01")
    lesson.run("tiny = ")
    most = 640_000_000 // (3_800_001 * 4) - 1
    outcomes = [lesson.quoted("knaplab.race(", items=most + n)[0].outcome for n in (-2, 2)]
    assert outcomes == ["done", "out_of_memory"]
    assert lesson.quoted("knaplab.check(", every_plan=every_plan)
    problems = [knaplab.generate("uncorrelated", items, 1000) for items in (14, 16, 18)]
    assert {run.status for run in knaplab.race(problems, [every_plan, "dp"])} == {"optimal"}


def test_how_it_works():
    def table(items, budget):
        row, changed, saved = np.zeros(budget + 1, int), [], []
        for memory, runtime in items:
            above, row = row, lesson.names["next_row"](row, memory, runtime)
            changed.append(row != above)
        for item in reversed(range(len(items))):
            if changed[item][budget]:
                saved.insert(0, items[item])
                budget -= items[item][0]
        return saved

    lesson = Lesson("02")
    lesson.run("items = [", "def next_row", "def table", "def last_row")
    lesson.run("def best_split", edit=("budget - share)", "budget - share + 1)"))
    lesson.run("def checked", "def peak_bytes")  # They must survive the mistake.
    report = lesson.quoted("checked(hirschberg")
    assert "over budget" in report.reason and len(report.counterexample) == 2
    before = lesson.quoted("peak_bytes(")
    assert 7 < before / lesson.quoted("peak_bytes(", table=table) < 9
    assert lesson.quoted("checked(table")
    lesson.run("def peak_bytes")


def test_scaling():
    largest = 100_000_000 // 8 - 1
    problems = [knaplab.generate("uncorrelated", 20, int(largest * n)) for n in (0.9, 1.1)]
    raced = knaplab.race(problems, "hirschberg", ram_cap="100 MB")
    assert [run.outcome for run in raced] == ["done", "out_of_memory"]

    def gap(problem, cells):
        return knaplab.race(problem, "hirschberg", cells=cells).to_pandas().gap_to_best[0]

    problem = Lesson("03").quoted("knaplab.generate(", knaplab=knaplab)
    gaps = [gap(problem, cells) for cells in (100, 1000, 10_000)]
    assert gaps[0] > gaps[1] > 0.01 > gaps[2]
    assert 0.5 < gap(knaplab.generate("uncorrelated", 2000, 10**9), 10_000) / gaps[1] < 2


def test_without_a_grid():
    def up_to_the_break(problem):
        order = np.argsort(-problem.runtime / problem.memory)
        return order[problem.memory[order].cumsum() <= problem.budget]

    def mended(problem):
        order = np.argsort(-problem.runtime / problem.memory)
        order = order[problem.memory[order] <= problem.budget]
        split = int((problem.memory[order].cumsum() <= problem.budget).sum())
        return max(order[:split], order[split : split + 1], key=lambda p: problem.runtime[p].sum())

    lesson = Lesson("04")
    lesson.run("split = ")
    assert "short" in lesson.quoted("knaplab.check(", up_to_the_break=up_to_the_break).reason
    assert lesson.quoted("knaplab.check(", up_to_the_break=mended)
    problems = [knaplab.generate(name, 40, 1_000_000) for name in ("uncorrelated", "odd-one-out")]
    raced = knaplab.race(problems, ["core", "ilp", "hirschberg"], time_limit=5)
    assert all(run.status == "optimal" for run in raced if run.solver == "hirschberg")
    with pytest.raises(knaplab.InvalidProblem, match="The budget is '1400'"):
        lesson.run("six = ", edit=("budget=14", "budget=1400"))
    lesson.run("six = ", edit=("budget=14", "budget=9"))


def pruned(problem):
    plans = [(0, 0, ())]
    for item, (size, cost) in enumerate(
        zip(problem.memory.tolist(), problem.runtime.tolist(), strict=True)
    ):
        more = [(m + size, r + cost, (*s, item)) for m, r, s in plans if m + size <= problem.budget]
        merged, plans = sorted(plans + more, key=lambda plan: (plan[0], -plan[1])), []
        for plan in merged:
            plans += [plan] * (not plans or plan[1] > plans[-1][1])
    return plans[-1][2]


def test_what_a_budget_buys():
    lesson, llama = Lesson("05"), knaplab.example("llama3-8b")
    assert lesson.quoted("knaplab.check(", knaplab=knaplab, mine=pruned)
    problems = [knaplab.generate(name, 18, 10**9) for name in ("uncorrelated", "subset-sum")]
    few, many = knaplab.race(problems, pruned)
    assert many.peak_bytes > 10 * few.peak_bytes and many.status == "optimal"
    greedy, core = knaplab.race(lesson.quoted("llama.with_budget", llama=llama), ["greedy", "core"])
    down_proj = llama.to_pandas().query("module.str.endswith('down_proj')").runtime.max()
    assert 0 <= core.runtime_saved - greedy.runtime_saved < down_proj


def test_your_own_solver():
    lesson = Lesson("06")
    lesson.run("def draft")
    lesson.run("def mine", edit=("more <= problem", "more < problem"))
    assert len(lesson.shown.counterexample) == 1
    cells = [
        "knaplab.check(mine, skip",
        "knaplab.race(problem",
        "swept = ",
        "tempfile.T",
        "def mine",
    ]
    lesson.run(*cells)  # With the mistake, and at last without it.
    assert lesson.shown.kind == "decimals"

    def exact(problem, mine=lesson.names["mine"]):
        *sizes, budget = (Fraction(str(n)) for n in [*problem.memory.tolist(), problem.budget])
        costs = [Fraction(str(n)) for n in problem.runtime.tolist()]
        columns = {"memory": np.array(sizes), "runtime": np.array(costs), "budget": budget}
        return mine(type("Exact", (), columns | {"__len__": lambda _: len(sizes)})())

    raced = knaplab.race(lesson.names["problem"], [lesson.names["mine"], pruned])
    assert [run.status for run in raced] == ["optimal"] * 2
    assert lesson.quoted("knaplab.check(", mine=exact)


def test_your_own_dials():
    lesson, titles = Lesson("07"), []
    lesson.run("def draw")
    lesson.names["draw"] = lambda samples, title: titles.append(title) or time.sleep(0.05)
    budget = widgets.IntSlider(3_000_000, min=100_000, max=10_000_000)
    lesson.names["budget"] = budget
    exec(re.search("`(solver = .*?)`", lesson.exercises)[1], lesson.names)
    lesson.code = [each.replace('problem, "dp"', "problem, solver.value") for each in lesson.code]
    lesson.run("def watch", edit=("3_800_000", "budget.value"))
    items, solver, watch = (lesson.names[name] for name in ("items", "solver", "watch"))
    budget.observe(watch, "value")
    items.value, budget.value, solver.value = 40, 5_000_000, "hirschberg"
    items.value = 100
    ends = [title for title in titles if title != "Running"]
    assert ends[1:] == ["40 items: done", "40 items: out of memory", "100 items: done"]

    def show(change):
        plan = knaplab.solve(knaplab.example("llama3-8b").with_budget(change.new))
        label.value = f"{len(plan.saved)} of 328 operations"

    panel, label = TradeoffPanel(), widgets.Label()
    lesson.quoted("panel.observe", panel=panel, show=show)
    panel.budget = "10%"
    assert label.value and label.value in page(panel)


@needs_compiler
def test_your_model_takes_another_model_and_any_order():
    lesson = Lesson("10")
    own = """
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(48, 48) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = torch.nn.functional.gelu(layer(x))
        return x.square().mean()

model, batch = Mine(), torch.randn(128, 48)"""
    imports, _, *rest = lesson.code
    for cell in [imports, own, *rest, *reversed(rest)]:
        exec(cell, lesson.names)
    assert len(lesson.names["problem"]) <= 8
