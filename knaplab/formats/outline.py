"""The problem of a run whose file does not hold the items."""

from dataclasses import fields
from typing import Any, NoReturn

from knaplab.errors import InvalidProblem
from knaplab.problem import Problem, ReadOnlyDict
from knaplab.units import format_size

NO_ITEMS = (
    "This problem comes from a file of runs that does not hold its items: "
    "read or generate the problem itself."
)


class Outline(Problem):
    """It has a length, a budget and a description. Its ``memory`` and ``runtime`` are None."""

    _items: int

    def __init__(
        self, items: int, budget: float, title: str, runtime_unit: str, about: dict[str, str]
    ) -> None:
        vars(self).update(dict.fromkeys(field.name for field in fields(Problem)), random=())
        vars(self).update(_items=items, budget=budget, title=title, runtime_unit=runtime_unit)
        vars(self).update(about=ReadOnlyDict(about))

    @property
    def _exact_memory(self) -> NoReturn:
        raise InvalidProblem(NO_ITEMS)

    _exact_runtime = _exact_memory

    def __len__(self) -> int:
        return self._items

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"memory": self._items}

    def __reduce__(self) -> tuple[Any, ...]:
        return Outline, (len(self), self.budget, self.title, self.runtime_unit, dict(self.about))

    def _summary(self) -> dict[str, str]:
        items = f"{len(self):,}, not in the file"
        return {"title": self.title, "items": items, "budget": format_size(self.budget)}
