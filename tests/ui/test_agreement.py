"""What a tab shows, downloads and offers as code are one thing, whatever was done before."""

import asyncio
import random
import re
from dataclasses import replace
from urllib.parse import urlencode

import numpy as np
import pytest

from knaplab import Outcome, Problem, Run, Status, formats, solve, ui
from knaplab.experiments import claims
from knaplab.experiments.display import sweep_charts, verdicts
from knaplab.experiments.run import Best, rules_out
from knaplab.peak.catalogue import card_of
from knaplab.peak.graph.step import write_step
from knaplab.ui.race.state import PRESETS
from knaplab.units import format_peak, format_seconds, format_share, format_size, parse_size
from tests.peak.graph.toy_steps import chain
from tests.ui.panels import check_figures, download, downloaded, finish, page

TABLE = b"name,a,b,runtime\nqkv,512,4,10\nup,256,2,7\nnorm,384,3,8\n"


def check_race(panel):
    state, problem = panel.state, downloaded(panel, "Problem JSON")
    if state.shown is None:
        assert (problem is None) == bool(state.dial_error)
        return
    assert f"{len(problem['memory']):,} items, RAM budget {format_size(problem['budget'])}" in page(
        panel._view
    )
    if plan := downloaded(panel, "Plan JSON"):
        assert plan["problem"] == {key: problem[key] for key in plan["problem"]}
        assert download(panel, "Plan JSON")[0].startswith(f"knaplab-race-{state.shown.number}-")
    assert all(solver in page(panel._view) for solver in state.shown.setup.solvers)


def check_tradeoff(panel):
    plan, problem = downloaded(panel, "Plan JSON"), downloaded(panel, "Problem JSON")
    if panel.state.dial_error:
        assert (plan, problem) == (None, None)
        assert "kt.compile(" not in page(panel)
        return
    assert f"RAM budget {format_size(problem['budget'])}" in page(panel)
    assert (plan is None) == ("no plan file" in page(panel))
    if plan:
        assert plan["budget"] == problem["budget"]
        assert plan["bound"] == solve(panel.state.problem).runtime_saved
        assert plan["gap"] == 0 or (problem["random"] and panel.state.keep_random)
        assert f"Saved {format_size(plan['memory'])}" in page(panel)
    if line := re.search(r'budget="(\d+) B", backend=', page(panel)):
        assert int(line[1]) == problem["budget"]
        assert set(problem["random"]) <= set(panel.state.solution.saved)


def check_walkthrough(panel):
    problem, state = downloaded(panel, "Problem JSON"), panel.state
    assert (problem is None) == bool(state.dial_error)
    if problem and state.view != "pick":
        assert f"{panel._place.value + 1} of {panel._place.max + 1}" in page(panel)
        assert problem["budget"] == int(state.budget)


def check_scaling(panel):
    runs = downloaded(panel, "Runs JSON")
    charts = (panel._view._time, panel._view._map)
    titles = " ".join(chart.figure["layout"]["title"]["text"] for chart in charts)
    assert len(runs["runs"] if runs else ()) == len(panel.results)
    assert all(run.problem.about["family"] in titles for run in panel.results)


def check_peak(panel):
    state, line = panel.state, re.search(r'peak="(\d+) B"', page(panel))
    assert bool(line) == (not state.dial_error and state.plan.peak <= state.limit)
    if line:
        assert int(line[1]) == parse_size(state.limit_text.replace(",", ""), "limit")
        assert f"Simulated peak {format_peak(state.plan.peak)}" in page(panel)


def check_fit(panel):
    plan, text = downloaded(panel, "Plan JSON"), page(panel)
    assert bool(plan) == ("It fits" in text) == ("kt.checkpoint(" in text)
    if plan:
        assert (
            card_of(re.search(r'memory="(.*?)"', text)[1], "memory").memory
            == plan["device"]["memory"]
        )
        assert f"Recomputed {format_share(plan['recompute'])}" in text
        assert f"Added time {format_seconds(plan['seconds'])}" in text
        assert ("accumulate=False" in text) != plan["accumulate"]
        code = download(panel, "Plain code")[1].decode()
        named = {block["path"] for block in plan["blocks"] if repr(block["path"]) in code}
        tiled = {each["block"] for each in plan.get("tiles", ())}
        assert named == tiled | {block["path"] for block in plan["blocks"] if block["checkpoint"]}
        assert (
            sum(panel.state.answer.parts.values()) + plan["device"]["reserve"]
            <= plan["device"]["memory"]
        )


BUDGETS = ["10%", "0.3", "1,500 MB", "500 MB", "lots", "2G"]
WALKS = {
    "RacePanel": (
        check_race,
        {
            "source": ["gpt2", "subset-sum", "vit-base"],
            "budget_text": BUDGETS,
            "items": ["20", "2", "300"],
        },
        lambda s: [
            s.run,
            s.run,
            lambda: (s.run(), s.stop()),
            lambda: s.races and s.show(s.races[0]),
        ],
    ),
    "TradeoffPanel": (
        check_tradeoff,
        {"source": ["gpt2", "vit-base"], "budget_text": BUDGETS, "keep_random": [True, False]},
        lambda s: [
            lambda: s.upload("t.csv", b"memory,runtime\n4,1\n5,2\n"),
            lambda: s.upload("no.csv", b"?"),
        ],
    ),
    "WalkthroughPanel": (
        check_walkthrough,
        {"view": ["pick", "table", "window", "hirschberg"], "budget": ["3", "40", "99"]},
        lambda s: [lambda: s.step(1), lambda: s.step(500), lambda: s.pick(2, True)],
    ),
    "ScalingPanel": (
        check_scaling,
        {
            "items": ["10", "x"],
            "family": ["uncorrelated", "subset-sum"],
            "axis": ["items", "cells"],
        },
        lambda s: [s.run_sweep, s.draw_map, lambda: s.measurements and s.show(s.measurements[0])],
    ),
    "PeakPanel": (
        check_peak,
        {
            "limit_text": ["20 MB", "1 MB", "?", "1,500 MB"],
            "device": ["64G", "?"],
            "optimizer_tensors": [0, 2],
        },
        lambda s: [s.fit_device],
    ),
    "FitPanel": (
        check_fit,
        {
            "model": ["llama3.2-1b", "gpt2", "vit-base"],
            "memory": ["8G", "24 GB", "15.5 GiB", "T4", "?"],
            "batch": ["1", "8", "0"],
            "tokens": ["512", "1,000"],
            "method": ["full", "lora"],
            "precision": ["bf16", "mixed"],
            "chunks": [True, False],
            "padded": [True, False],
            "accumulate": [True, False],
        },
        lambda s: [s.use_largest_batch],
    ),
}
QUICK = {
    "RacePanel": {"solvers": ("greedy",)},
    "ScalingPanel": {"solvers": ("greedy",), "repeats": "1", "items": "10", "cells": "1,000"},
}


@pytest.mark.parametrize("name", WALKS)
def test_a_random_walk(name):
    check, dials, actions = WALKS[name]
    chance = random.Random(name)

    async def walk():
        panel = getattr(ui, name)()
        state = panel.state
        state.turn(**QUICK.get(name, {}))
        state.stop()
        for _ in range(40):
            dial = chance.choice(list(dials))
            typed = chance.choice(dials[dial])
            state.set_trait(dial, typed)
            assert getattr(state, dial) == typed
            if chance.random() < 0.25:
                with state.reporting():
                    chance.choice(actions(state))()
            while state.running:
                await state.task
            assert "went wrong" not in state.error
            check(panel)

    asyncio.run(walk())


def test_races_are_kept_whole_and_can_be_laid_side_by_side():
    panel = ui.RacePanel()
    state = panel.state
    state.turn(solvers=("greedy", "core"), budget_text="5 kB")
    finish(state, state.run)
    first = download(panel, "Plan JSON")
    for budget in range(6, 16):
        state.budget_text = f"{budget} kB"
        finish(state, state.run, state.stop)
    assert "not run" in page(panel)
    state.lay_beside(state.races[0])
    assert "from race 1 to race 11: RAM budget from 5 kB to 15 kB." in page(panel)
    assert download(panel, "Plan JSON", view=1) == first
    state.show(state.races[0])
    assert download(panel, "Plan JSON") == first
    assert re.search("leanest|less memory", page(panel))


def test_a_solver_that_cannot_fit_says_what_it_needs_and_a_grid_is_offered():
    panel = ui.RacePanel()
    state = panel.state
    state.turn(
        items="500", total="4 GiB", budget_text="2 GiB", solvers=("hirschberg",), ram_cap="20 MB"
    )
    finish(state, state.run)
    assert re.search(r"needs \S+ GB, which is more than its RAM cap of 20 MB", page(panel))
    state.coarsen()
    finish(state, state.run)
    assert state.shown.results[0].outcome == "done"


def test_the_compile_preset_has_pytorchs_grid_and_warns_of_dropout():
    panel = ui.RacePanel()
    panel.state.turn(**PRESETS["Inside torch.compile"][1] | {"solvers": ("dp",)})
    finish(panel.state, panel.state.run)
    assert panel.state.setup.control.cells == 3000
    assert "recomputes 25 random operations" in page(panel)


def test_an_upload_shows_how_it_was_read_and_takes_choices():
    panel = ui.TradeoffPanel()
    state = panel.state
    finish(state, lambda: state.upload("ops.csv", TABLE))
    assert "ops.csv was not read" in page(panel)
    finish(state, lambda: state.choose_column("memory", "a"))
    assert "3 items, with 1.15 kB of memory" in page(panel)
    state.budget_text = "600 MB"
    finish(state, lambda: state.choose_unit("MB"))
    assert re.search(r"qkv\s+512 MB", page(panel))
    assert (state.budget, state.error) == (600e6, "")


def test_a_trace_with_relative_sizes_gets_a_share_in_its_snippet():
    panel = ui.TradeoffPanel(Problem([0.2, 0.25], [1, 2], 0.3, full_memory=1))
    assert "budget=0.3)" in page(panel)


def test_the_peak_tab_keeps_what_was_typed_and_takes_a_step(tmp_path):
    state = ui.PeakPanel(chain()).state
    state.turn(device="64G", limit_text="100 B")
    write_step(chain(3), tmp_path / "step.json.gz")
    state.upload("step.json.gz", (tmp_path / "step.json.gz").read_bytes())
    assert (state.device, state.capacity, len(state.curve_search.step.ops)) == (
        "64G",
        64e9,
        len(chain(3).ops),
    )
    state.device = "much"
    with pytest.raises(ValueError, match="Device size is 'much'"):
        state.fit_device()


def test_each_view_starts_at_its_first_step_and_picks_follow_their_items():
    panel = ui.WalkthroughPanel()
    state = panel.state
    state.pick(2, True)
    for view in ("table", "window", "hirschberg"):
        state.view = view
        assert state.position == panel._place.value == 0
        state.step(1000)
    assert "Most cells alive 26" in page(panel)
    state.table = state.table.replace("scores, 6, 8\n", "").replace("norm, 1, 1", "norm, 0, 0")
    assert [state.problem.names[item] for item in state.picked] == ["attn_out"]
    captions = " ".join(frame.caption for frames in state.frames.values() for frame in frames)
    assert "norm costs nothing to recompute" in captions
    assert "It is a tie" in captions
    check_figures(panel)


def test_a_link_restores_dials_checks_them_and_starts_nothing():
    board = ui.Dashboard()
    board._restore(
        urlencode({"tab": "scaling", "items": "9", "family": "<b>", "solvers": "core,ilp"})
    )
    state = board.panels["Scaling"].state
    assert (state.solvers, state.family, state.running) == (("core", "ilp"), "uncorrelated", False)
    assert "Items is '9'" in state.error
    assert "no family &#x27;&lt;b&gt;" in board._notice.value
    assert "not kept in a link" in board._notice.value
    other = ui.Dashboard()
    other._restore(board._page.query)
    assert other.panels["Scaling"].state.link() == state.link()


def measured(solver, outcome, seconds, saved=None, items=2, cells=5):
    problem = Problem([4, 3] + [9] * (items - 2), [2, 1] + [0] * (items - 2), cells)
    plan = saved and solve(problem).__class__(
        problem, solver, np.arange(items) == 2 - saved, 4, saved, Status.FEASIBLE, 2
    )
    return Run(problem, solver, Outcome(outcome), seconds, solution=plan)


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (
            [measured("greedy", "done", 1, 1), measured("ilp", "timed_out", 5, 2)],
            "ilp had it,<br>unfinished",
        ),
        ([measured("greedy", "done", 1, 1)], "not finished"),
        (
            [
                replace(measured("greedy", "done", 1, 1), best=Best(2, True)),
                measured("ilp", "timed_out", 5),
            ],
            "none<br>reached it",
        ),
        ([measured("greedy", "done", 1, 1), measured("ilp", "done", 5, 2)], "<b>ilp</b>"),
        (
            [measured("ilp", "timed_out", 5), measured("greedy", "done", 1, 2, items=3)],
            "– ilp: not run",
        ),
    ],
)
def test_the_map_says_only_what_was_measured(runs, text):
    figure = sweep_charts.winners(runs, ("greedy", "ilp"))
    assert text in figure["data"][0]["text"][-1]


def test_a_solver_that_timed_out_is_said_to_have_the_best_plan():
    runs = [measured("greedy", "done", 1, 1), measured("ilp", "timed_out", 5, 2)]
    assert "ilp ran out of time after 5 s, but had the best plan" in verdicts.sentence(runs)


def test_only_a_grid_solver_is_dropped_along_the_cells():
    assert [rules_out(measured(name, "timed_out", 1), name, 2, 50) for name in ("dp", "ilp")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("quick", "holds", "pairs"),
    [
        ([0.3], True, 1),
        ([0.8] * 3, True, 3),
        ([0.9, 1.1, 0.9, 1.0, 0.9], None, 5),
        ([1.3] * 3, False, 3),
    ],
)
def test_a_close_timing_is_repeated_or_left_undecided(quick, holds, pairs):
    times = iter(quick)
    found = claims._faster(
        "", "", lambda: measured("ilp", "done", next(times)), lambda: measured("dp", "done", 1), 0
    )
    assert (found.holds, len(found.runs)) == (holds, 2 * pairs)


def test_pytorchs_four_solvers_join_a_sweep():
    pytest.importorskip("torch")
    state = ui.ScalingPanel().state
    solvers = ("torch-dp", "torch-hirschberg", "torch-ilp", "torch-greedy")
    state.turn(solvers=solvers, items="30", cells="1,000", repeats="1")
    finish(state, state.run_sweep)
    assert [(run.solver, run.outcome) for run in state.results] == [
        (name, "done") for name in solvers
    ] * 2
    assert formats.dumps(state.results, "csv").count(b"torch-ilp") == 2
