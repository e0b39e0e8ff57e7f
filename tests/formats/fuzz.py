"""Fuzz the reader, outside CI: `python tests/formats/fuzz.py CORPUS -max_total_time=120`.

It needs `pip install atheris`. Anything but `InvalidProblem` is a fault, and so is a problem that
changes when it is written and read again.
"""

import shutil
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["knaplab"]):
    from knaplab.errors import InvalidProblem
    from knaplab.formats import dumps, instance_names, loads

SEEDS = {
    "german": "Titel\nName;Size (MiB);Zeit;Time\r\na;1.024,5;x;7,5 ms\r\nb;2;;3 s\r\n;;\r\n",
    "quoted": 'value\tweight\top\n(s)\t(kB)\t\n1e3\t"1,234,567"\t"a""\nb"\n2\t3 GB\tTotal x\n',
    "spaces": "# item  memory (B) flops\na 1 MB 2\nb 3 4\nsum 4 6\n",
    "ortega": "3 10\n1 2\n3 4\n5.5 6\n0 1 1\n",
    "kplib": "\n2\n10\n\n1 2\n3 4\n",
    "jooken": "2\n0 1 2\n1 3 4\n10\n",
    "pisinger": "a\nn 1\nc 5\nz 3\ntime 0.0\n1,3,4,1\n-----\n\nb\nn 1\nc 5\n1,3,4,1\n",
    "artifact": '{"Knapsack Input Runtimes": [1, 2], "Knapsack Input Memories": [0.5, 1e-3], '
    '"Absolute Memories": [5, 6], "Memory Budget": 0.3, "Knapsack Saved Nodes": [1]}',
}


def check(data: bytes) -> None:
    try:
        names = instance_names(data)
        problem = loads(data, default_budget="30%", instance=names[-1] if names else None)
        table = dumps(problem, "csv")
    except InvalidProblem:
        return
    assert loads(dumps(problem, "json")) == problem
    if len(problem):
        again = loads(table, budget=0)
        assert again.names == problem.names
        assert (again.memory == problem.memory).all() and (again.runtime == problem.runtime).all()


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    shutil.copytree(Path(__file__).with_name("samples"), corpus, dirs_exist_ok=True)
    for name, text in SEEDS.items():
        (corpus / name).write_text(text)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
