from typing import Any


def register(parser: Any, commands: Any) -> None:
    pass
