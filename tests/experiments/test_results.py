import copy
import csv
import dataclasses
import json
import pickle
from operator import attrgetter
from pathlib import Path

import pandas
import pytest

import knaplab
from knaplab import InvalidProblem, Problem, Results, generate, race, read_runs, sweep, write
from knaplab.experiments.report import report
from knaplab.experiments.run import Origin

SAMPLES = Path(__file__).parents[1] / "formats" / "samples"
NASTY = '=</script><img src=x onerror="alert(1)">'
OWN = Problem([4, 2, 3], [10, 7.5, 8], 5, [NASTY, "up", "norm"], title=NASTY, about={"k": NASTY})


def everything(problem):
    return range(len(problem))


def first(problem):
    return [0]


def fails(problem):
    print(NASTY)
    raise KeyError(NASTY)


@pytest.fixture(scope="module")
def raced():
    return race(OWN, [everything, fails, first, "dp"], ram_cap="640 MB")


@pytest.fixture(scope="module")
def swept():
    return sweep([everything, "hirschberg"], items=[20, 40], cells=[1000, 3000], repeats=2, seed=3)


def reopened(results, folder, change=lambda document: None):
    write(results, folder / "runs.json")
    document = json.loads((folder / "runs.json").read_text())
    change(document)
    (folder / "runs.json").write_text(json.dumps(document))
    return read_runs(folder / "runs.json")


def test_results_are_a_sequence_and_a_table(raced):
    assert (len(raced), raced[-1].solver, raced[1:3].runs) == (4, "dp", raced.runs[1:3])
    frame = raced.to_pandas()
    assert list(frame.verdict) == ["over_budget", "no_plan", "short", "optimal"]
    assert list(frame[frame.within_budget].solver) == ["first", "dp"]
    assert frame.gap_to_best.tolist()[2:] == [5.5 / 15.5, 0]
    assert frame.gap_to_best[:2].isna().all()
    assert Results().to_pandas().empty


def test_dataclass_tools_work_on_results(raced):
    solution = raced[-1].solution
    for thing in (OWN, solution, raced[-1], knaplab.frontier(OWN)):
        assert len(pandas.DataFrame([thing])) == 1
        assert dataclasses.asdict(thing)["memory"] is not None
    for thing in (OWN, solution, raced[-1], raced):
        assert (
            dataclasses.replace(thing) == copy.deepcopy(thing) == pickle.loads(pickle.dumps(thing))
        )
    assert dataclasses.asdict(solution)["problem"]["about"] == {"k": NASTY}
    assert dataclasses.replace(OWN, budget=9) == OWN.with_budget(9)
    assert len(pandas.DataFrame(raced)) == 4
    with pytest.raises(TypeError, match="read-only"):
        OWN.about["k"] = ""


def test_overspending_shows_in_every_view_and_file(raced, swept, tmp_path):
    for results in (raced, swept):
        charts = ("time", "memory", "map") if results is swept else ("time", "memory")
        texts = [repr(results[0]), repr(results), results._repr_html_()]
        texts += [results.plot(chart).to_json() for chart in charts]
        for name in ("runs.json", "runs.csv", "report.html"):
            write(results, tmp_path / name)
            texts.append((tmp_path / name).read_text())
        assert all("over budget" in text for text in texts)


def test_charts_hold_the_measurements(raced, swept):
    bars = raced.plot("time").data[0]
    assert list(bars.x) == [run.seconds for run in raced]
    lines = {trace.name: trace for trace in swept.plot().data}
    medians = swept.to_pandas().query("solver == 'hirschberg' and cells == 3000").groupby("items")
    assert list(lines["hirschberg, 3,000 cells"].y) == pytest.approx(list(medians.seconds.median()))
    with pytest.raises(InvalidProblem, match="choose from memory, time, plan"):
        raced.plot("map")
    with pytest.raises(InvalidProblem, match="Only experiments of one kind"):
        (raced + swept).plot()


def test_json_keeps_everything(raced, swept, tmp_path):
    again = reopened(raced + swept, tmp_path)
    assert again == raced + swept
    assert again[0].is_saved.all()
    assert again[3].solution.saved == (1, 2)
    assert len(json.loads((tmp_path / "runs.json").read_text())["problems"]) == 5


def test_two_machines_stay_apart(swept, tmp_path):
    far = Origin({"processor": "far away"}, "sweep", "2026-01-02T03:04:05")
    both = reopened(swept + [dataclasses.replace(run, origin=far) for run in swept], tmp_path)
    assert both.to_pandas().processor.value_counts()["far away"] == len(swept)
    assert "[2] Sweep. uncorrelated (far away, 2026-01-02 03:04 UTC)" in repr(both)
    names = {trace.name for trace in both.plot().data}
    assert names >= {"hirschberg [1], 1,000 cells", "hirschberg [2], 1,000 cells"}


def test_a_file_stays_within_what_can_be_read(swept, tmp_path, monkeypatch):
    monkeypatch.setattr("knaplab.experiments.runs_file.MAX_ITEMS", 50)
    again = reopened(swept, tmp_path)
    assert {(len(run.problem), run.is_saved is None) for run in again} == {(20, False), (40, True)}
    assert again.to_pandas().equals(swept.to_pandas())


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("runs*.json")), ids=lambda path: path.stem)
def test_stored_runs_open_with_what_they_have(path, tmp_path):
    stored, results = json.loads(path.read_text()), read_runs(path)
    for record, run in zip(stored["runs"], results, strict=True):
        for field in set(record) & {*vars(run)} - {
            "problem",
            "samples",
            "is_saved",
            "best",
            "origin",
        }:
            assert getattr(run, field) == record[field]
        assert (len(run.problem), run.problem.about) == (
            record["problem"]["items"],
            record["problem"]["about"],
        )
        assert list(map(list, run.samples)) == record["samples"]
        assert run.origin.machine == stored["environment"]
    assert reopened(results, tmp_path) == results
    assert len(pandas.DataFrame(results)) == len(results.to_pandas())
    assert results[0].solver in repr(results)
    assert b"To repeat it" in report(results)


def test_stored_plans_and_a_functions_source_open_whole(tmp_path):
    path = SAMPLES / "runs_with_a_function.json"
    results = read_runs(path)
    assert [run.solution.saved for run in results] == [(0,), (0,), (1, 2)]
    assert "import math\n\ndef by_ratio(memory, runtime, budget):" in results.code()
    write(results, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())


def test_a_problem_that_a_file_lacks_is_not_made_up(tmp_path):
    results = read_runs(SAMPLES / "runs_of_the_race_tab.json")
    assert (results[0].solution, results[0].within_budget) == (None, True)
    assert "Check this: the file does not hold the items" in results.code()
    for use in (knaplab.solve, race, lambda problem: write(problem, tmp_path / "p.json")):
        with pytest.raises(InvalidProblem, match="does not hold its items"):
            use(results[0].problem)


@pytest.mark.parametrize(
    ("run", "fields", "cause"),
    [
        (0, {"status": "optimal", "bound": 25.5}, "Run 1: Its status does not follow"),
        (2, {"status": "optimal"}, "Run 3: Its status does not follow"),
        (3, {"is_saved": "100"}, "not those of its plan"),
        (3, {"is_saved": None, "runtime_saved": 99, "bound": 99}, "a 0 or a 1 for each item"),
        (2, {"is_saved": None, "runtime_saved": 12}, "a 0 or a 1 for each item"),
        (2, {"best": [10, True]}, 'Run 3: Its "best"'),
        (2, {"best": [10, True], "bound": 10, "status": "optimal"}, 'Run 3: Its "best"'),
        (1, {"best": [99, False]}, 'Run 2: Its "best"'),
        (3, {"best": [16, True]}, 'Run 4: Its "best"'),
        (3, {"best": [1, False]}, 'Run 4: Its "best"'),
        (3, {"is_saved": "1x0"}, "a 0 or a 1 for each item"),
        (3, {"seconds": float("nan")}, '"seconds" has nan'),
        (3, {"outcome": "won"}, "\"outcome\" has 'won'"),
        (3, {"samples": [[1, 2]]}, '"samples" has'),
        (3, {"problem": {"index": 7}}, '"index" is 7'),
        (3, {"solver": None}, '"solver" is missing'),
    ],
)
def test_a_changed_file_is_refused(raced, tmp_path, run, fields, cause):
    with pytest.raises(InvalidProblem, match=cause):
        reopened(raced, tmp_path, lambda document: document["runs"][run].update(fields))


def test_a_proof_is_checked_where_no_other_run_refutes_it(raced, tmp_path):
    forged = {"best": [10, True], "bound": 10, "status": "optimal"}
    with pytest.raises(InvalidProblem, match="cannot be true"):
        reopened(raced[2:3], tmp_path, lambda document: document["runs"][0].update(forged))


@pytest.mark.parametrize(
    "limit", ["files.MAX_FILE_BYTES", "documents.MAX_JSON_VALUES"], ids=["bytes", "values"]
)
def test_runs_open_at_any_length(swept, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"knaplab.formats.{limit}", 300)
    assert reopened(swept, tmp_path) == swept
    with pytest.raises(InvalidProblem, match="over the limit"):
        knaplab.read(tmp_path / "runs.json")


def test_unusual_runs_open_again(tmp_path):
    extreme = Problem([1e305, 0.1, 2.0], [-3, 1e302, 1e-300], 1e306)
    results = race(extreme, [everything, first, "core"], time_limit=1e301, ram_cap=1e9 + 0.5)
    assert reopened(results, tmp_path) == results
    by_hand = knaplab.Run(OWN, "mine", knaplab.Outcome.DONE, memory=9, runtime_saved=25.5)
    assert reopened([by_hand], tmp_path)[0].runtime_saved == 25.5


def test_no_value_in_a_file_gives_a_raw_error(raced, tmp_path):
    write(raced, tmp_path / "runs.json")
    good = json.loads((tmp_path / "runs.json").read_text())
    refused = 0
    for key in good["runs"][3]:
        for value in (None, -1, 0, 1e299, "x", [], [[]], {}, True):
            document = copy.deepcopy(good)
            document["runs"][3][key] = value
            (tmp_path / "runs.json").write_text(json.dumps(document))
            try:
                results = read_runs(tmp_path / "runs.json")
            except InvalidProblem:
                refused += 1
            else:
                assert "dp" in repr(results) + results.code() or key == "solver"
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "cause"), [("runs.csv", "not JSON"), ("problem.json", "not 'runs'")]
)
def test_other_files_are_named(name, cause):
    with pytest.raises(InvalidProblem, match=f"{name}: .*{cause}"):
        read_runs(SAMPLES / name)


def test_opening_a_file_runs_nothing(raced, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    results = reopened(raced, tmp_path, lambda d: d["runs"][0]["origin"].update(definition=trap))
    write(results, tmp_path / "report.html")
    assert trap in results.code()
    assert not (tmp_path / "ran").exists()


def test_users_text_stays_text(raced, tmp_path):
    named = Results(dataclasses.replace(run, solver=f"{NASTY}{n}") for n, run in enumerate(raced))
    for text in (report(named).decode(), named._repr_html_(), named.plot("time").to_json()):
        assert "<img src=x" not in text.replace("\\u003c", "<")
    write(named, tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open(newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def essence(results):
    same = attrgetter("solver", "outcome", "runtime_saved", "ram_cap", "time_limit", "cells")
    return [(run.problem.memory.tolist(), run.problem.budget, same(run)) for run in results]


@pytest.mark.parametrize(
    "make",
    [
        lambda: race(OWN, [everything, fails, "dp"], ram_cap="90 MB"),
        lambda: race(knaplab.example("gpt2").with_budget("10%"), "hirschberg", cells=500),
        lambda: race(generate("subset-sum", 60, 999, 4), everything, time_limit=None),
        lambda: race(generate("subset-sum", 60, 700, total="2 kB"), everything),
        lambda: race(generate("subset-sum", 60, 999, 4).with_budget(500), everything),
        lambda: sweep(everything, items=[10, 20], cells=50, repeats=2, family="weakly", seed=2),
        lambda: Results(
            [knaplab.measure(OWN, everything), knaplab.measure(OWN, fails, ram_cap=10**8)]
        ),
    ],
)
@pytest.mark.slow
def test_the_code_repeats_the_experiment(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results, names = make(), {}
    write(results, "runs.json")
    exec(read_runs("runs.json").code(), names)
    assert essence(names["results"]) == essence(results)


def test_only_runs_make_a_report(tmp_path):
    for thing in (OWN, [], Results()):
        with pytest.raises(InvalidProblem, match="a report needs runs"):
            write(thing, tmp_path / "report.html")
    assert not list(tmp_path.iterdir())
