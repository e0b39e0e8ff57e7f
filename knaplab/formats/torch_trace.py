"""PyTorch's `min_cut_information` artifact, alone or inside a TORCH_TRACE log.

Fields are copied by name, so the artifact's stack traces and paths never reach a problem.
"""

import math
import re
from functools import partial
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import parse_json
from knaplab.formats.files import check_items, naming
from knaplab.formats.problems import Draft, Entry
from knaplab.problem import index_column, number_column, text_column
from knaplab.units import as_fraction, format_runtime, format_size

_RUNTIMES = "Knapsack Input Runtimes"
_RATIOS = (
    "More Aggressive Saved Values Mem Ratio",
    "Aggressive Recomputation Saved Values Mem Ratio",
)
_LOG_LINE = re.compile(r'^[DIVWE]\d{4} [\d:.]++ ++\d++ \S++ \{"', re.MULTILINE)
_ARTIFACT = re.compile(
    r'\{"artifact": \{"name": "min_cut_information"(?P<context>[^\r\n]*+)'
    r"(?P<payload>(?:\r?\n[\t ][^\r\n]*+)*+)"
)
_TORCH_VERSION = re.compile(r'"pytorch_version": "([\w.+]{1,40})"')
# Attention is left out: the artifact does not say whether it uses dropout.
_RANDOM_OP = re.compile(
    r"\.(?:\w{0,20}dropout|(?:philox_|inductor_)?rand(?:n|int|om|perm)?(?:_like)?|inductor_seeds?"
    r"|bernoulli|(?:log_)?normal(?:_functional)?|uniform|multinomial|binomial|poisson|exponential"
    r"|geometric|cauchy|rrelu_with_noise(?:_functional)?)_?(?:\.|$)"
)


def is_artifact(document: Any) -> bool:
    return isinstance(document, dict) and (_RUNTIMES in document or "Joint Graph Size" in document)


def find_graphs(log: str) -> list[Entry] | None:
    """Return the knapsacks in a TORCH_TRACE log, or None for other text."""
    graphs: list[Entry] = []
    for match in _ARTIFACT.finditer(log):
        ids = dict(re.findall(r'"(rank|frame_id|frame_compile_id)": (\d{1,9})', match["context"]))
        name = f"graph {ids.get('frame_id', len(graphs))}/{ids.get('frame_compile_id', 0)}"
        name = f"rank {ids['rank']} {name}" if "rank" in ids else name
        graphs.append(Entry(name, partial(_parse_logged, match, name)))
    if not graphs and _LOG_LINE.search(log, 0, 10_000):
        raise InvalidProblem(
            "This TORCH_TRACE log has no min_cut_information: run again with "
            "AOT_PARTITIONER_DEBUG=1 and an activation_memory_budget that is above 0 "
            "and low enough to reach the knapsack, such as 0.3."
        )
    return graphs or None


def _parse_logged(match: re.Match[str], name: str) -> Draft:
    line = match.string.count("\n", 0, match.start()) + 2
    with naming(f"The min_cut_information of {name}, from line {line}"):
        draft = parse_artifact(parse_json(match["payload"].strip(), first_line=line), name)
    if version := _TORCH_VERSION.search(match.string):
        draft.arguments["about"]["torch"] = version[1]
    return draft


def parse_artifact(artifact: Any, title: str) -> Draft:
    """Read the knapsack that PyTorch solved, under the budget that it had."""
    runtime = _numbers(artifact, _RUNTIMES)
    in_bytes = "Absolute Memories" in artifact
    memory = _numbers(artifact, "Absolute Memories" if in_bytes else "Knapsack Input Memories")
    order = "Recomputable Banned Nodes Order"
    names = text_column(artifact.get(order), order)
    ops = names and [_operator(artifact, name) for name in names]
    full_memory = _full_memory(artifact, memory) if in_bytes else 1
    # The default estimator counts FLOPs. The others give floats, in units of their own.
    unit = "FLOPs" if all(isinstance(cost, int) for cost in runtime) else ""
    ratios = [ratio for key in _RATIOS if (ratio := _number(artifact, key)) is not None]
    draft = Draft(
        {
            "memory": memory,
            "runtime": runtime,
            "names": names,
            "ops": ops,
            "random": [index for index, op in enumerate(ops or ()) if _RANDOM_OP.search(op)],
            "full_memory": full_memory,
            "knapsack_used_up_to": max(0, min(1, *ratios)) if ratios else None,
            "title": title,
            "runtime_unit": unit,
            "about": {},
        }
    )
    share = _number(artifact, "Memory Budget")
    if share is not None and full_memory is not None:
        budget = math.floor(as_fraction(share) * full_memory) if in_bytes else share
        draft.arguments["budget"] = budget
    if not in_bytes:
        draft.notes.append("The trace gives sizes as shares, not bytes: use a budget such as 30%.")
    plan = "Knapsack Saved Nodes"
    if plan in artifact and len(memory) == len(runtime):
        saved = index_column(artifact[plan], plan, len(memory))
        size, cost = (sum(column[i] for i in saved) for column in (memory, runtime))
        draft.arguments["about"] = {
            "PyTorch's plan": f"saves {len(saved):,} of {len(memory):,} items, memory "
            f"{format_size(size) if in_bytes else f'{size:.3g}'}, "
            f"runtime saved {format_runtime(cost, unit)}",
            "PyTorch's saved items": " ".join(map(str, saved)),
        }
    return draft


def _numbers(artifact: Any, key: str) -> list[Any]:
    if not isinstance(artifact, dict) or not isinstance(artifact.get(key), list):
        raise InvalidProblem(
            f'The artifact has no list "{key}": give it whole, as PyTorch logs it.'
        )
    check_items(len(artifact[key]))
    return list(number_column(artifact[key], f'"{key}"', None, signed=key == _RUNTIMES).tolist())


def _number(artifact: dict[str, Any], key: str) -> float | None:
    value: float | None = artifact.get(key)
    if value is not None and not (type(value) in (int, float) and abs(value) < 1e18):
        raise InvalidProblem(f'"{key}" is {value!r:.60}: give a number below 1e18.')
    return value


def _full_memory(artifact: dict[str, Any], memory: list[Any]) -> int | None:
    """The bytes between saving only the inputs and saving for speed."""
    least, most = (_number(artifact, f"{end} Activation Size (GB)") for end in ("Min", "Max"))
    if least is not None and most is not None:
        return round(most * 1e9) - round(least * 1e9)
    # PyTorch divides every size by this span, so any one item gives it back.
    share = max(_numbers(artifact, "Knapsack Input Memories"), default=0)
    return round(as_fraction(max(memory)) / as_fraction(share)) if share and memory else None


def _operator(artifact: dict[str, Any], name: str) -> str:
    target: Any = artifact
    for key in ("Joint Graph Node Information", name, "target"):
        target = target.get(key) if isinstance(target, dict) else None
    # Anything but a dotted name is some object's repr, which may hold a path.
    match = re.fullmatch(
        r"([\w.]++)|<(?:built-in )?(?:function|method) (\w++).*", str(target or "")
    )
    return (match[1] or match[2]) if match else ""
