"""What was uploaded on any of the lab's tabs, for the others to offer too."""

from collections.abc import Callable
from dataclasses import dataclass, field

from knaplab.problem import Problem
from knaplab.results.experiment import Experiment


@dataclass(eq=False)
class Shelf:
    """``problems`` go by their files' names. Each experiment comes with the name of its file."""

    problems: dict[str, Problem] = field(default_factory=dict)
    experiments: list[tuple[str, Experiment]] = field(default_factory=list)
    watchers: list[Callable[[], object]] = field(default_factory=list)
    is_shared: bool = False

    def announce(self) -> None:
        for watcher in self.watchers:
            watcher()
