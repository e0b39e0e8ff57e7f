"""Finding the processes that a child process has started, to count their memory and end them."""

from contextlib import suppress

import psutil

_MOST_ROUNDS = 100


class ProcessFamily:
    """The descendants of some processes. Create it before they start any.

    An orphan has lost its place in the tree, so it is known by ``mark``, a variable that it
    inherits in its environment. Each look inspects only processes that are new, and so is cheap.
    """

    def __init__(self, mark: str) -> None:
        self.mark = mark
        self._seen = set(psutil.pids())
        self._elders: list[psutil.Process] = []
        self._members: list[psutil.Process] = []

    def descends_from(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._elders.append(psutil.Process(pid))

    def members(self) -> list[psutil.Process]:
        before, self._seen = self._seen, set(psutil.pids())
        self._members = list(filter(is_alive, self._members))
        for pid in sorted(self._seen - before - {elder.pid for elder in self._elders}):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                # Processes compare by their start time too, so a reused id is no relative.
                if (
                    process.parent() in self._elders + self._members
                    or self.mark in process.environ()
                ):
                    self._members.append(process)
        return self._members

    def end(self) -> None:
        """Kill them all, and any that they start meanwhile."""
        killed: set[psutil.Process] = set()
        for _ in range(_MOST_ROUNDS):
            if not (left := set(self.members()) - killed):
                return
            for member in left:
                with suppress(psutil.Error):
                    member.kill()
            killed |= left


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
