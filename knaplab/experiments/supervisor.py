"""`measure`: keep worker processes, give them jobs, and turn the end of each into a `Run`."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event

from knaplab.errors import InvalidPlan, OutOfMemory, PlanWarning
from knaplab.experiments.monitor import History, OnSample, Worker, users_traceback
from knaplab.experiments.run import Best, Origin, Outcome, Run, environment
from knaplab.experiments.warm_process import SHARED, WarmProcess
from knaplab.experiments.warming import LoadRecipe
from knaplab.experiments.worker import Finished, Job
from knaplab.problem import Problem, Solution, Status, checked_problem
from knaplab.solvers import functions
from knaplab.solvers.forms import Role
from knaplab.solvers.function_source import PickledFunction, definition, pickled_function
from knaplab.solvers.registry import TABLE, TORCH_SOLVERS, Solver, SolverInfo, solver_info
from knaplab.solvers.support import child, integers, needs
from knaplab.solvers.support.control import Control, available_memory, checked_control
from knaplab.units import format_seconds, format_size

_MANY_CELLS = 100_000  # For a table in plain Python.
_LOADING_BYTES = 4 * 10**9  # What imports may reserve in a warm-up, beyond the cap.
_COLD = "did not get through a warm-up on three items, so any importing or compiling was measured"
_COMPILED = "had numba compile something that its warm-up could not prepare, and that was measured"


def measure(
    problem: Problem,
    solver: Solver = "core",
    *,
    ram_cap: float | str | None = None,
    time_limit: float | None = None,
    cells: int | None = None,
    threads: int = 1,
    on_sample: OnSample | None = None,
    cancel: Event | None = None,
) -> Run:
    """Run one solver in a worker process, and measure its time and its real memory.

    The options are those of `solve`, but nothing is refused in advance: a solver that needs too
    much really runs into the cap. With no cap, the machine's free memory is the cap.

    Parameters
    ----------
    solver
        A name or a function, as for `solve`. Here PyTorch's four names get the exact grid, as ours
        do, unless ``cells`` says otherwise.
    on_sample
        Called with each sample as it is taken.
    cancel
        Set it, from any thread, to end the run.
    """
    problem, info = checked_problem(problem), solver_info(solver)
    control = checked_control(time_limit, ram_cap, cells, threads)
    if info.name in TORCH_SOLVERS and cells is None:
        control.cells = needs.exact_cells(problem)
    with Supervisor(cancel) as supervisor:
        run = supervisor.measure(problem, info, control, on_sample)
        return run if info.function is None else supervisor.with_proofs([run])[0]


def solve_in_worker(problem: Problem, info: SolverInfo, control: Control) -> Solution:
    """`solve` for a function under limits. It raises if the run gives no plan."""
    with Supervisor() as supervisor:
        (run,) = supervisor.with_proofs([supervisor.measure(problem, info, control)])
    if run.printed:
        print(run.printed)
    if run.outcome is Outcome.DONE and run.solution:
        if functions.MISCOUNTED in run.message:
            warnings.warn(f"{run.solver} {run.message}", PlanWarning, stacklevel=3)
        return run.solution
    if run.outcome is Outcome.DONE and run.is_value_alone:
        raise InvalidPlan(f"{run.solver} {functions.value_alone(run.runtime_saved)}")
    errors = {Outcome.OUT_OF_MEMORY: OutOfMemory, Outcome.TIMED_OUT: TimeoutError}
    raise errors.get(run.outcome, InvalidPlan)(f"{run.solver} {run.message}")


class Supervisor:
    """Owns the workers. Each run of a function gets a clean one, and our own solvers share one.

    Without ``peaks_matter``, it keeps a worker even on a system where that hides memory, and
    functions share it too where they cannot have forks.

    Attributes
    ----------
    has_worker
        Whether the last run left its process alive and well.
    """

    def __init__(
        self,
        cancel: Event | None = None,
        *,
        experiment: str = "",
        on_poll: Callable[[], object] = lambda: None,
        hard_cap: bool = child.ON_LINUX,
        peaks_matter: bool = True,
    ) -> None:
        self.cancel = cancel or Event()
        date = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.origin = Origin(environment(), experiment, date)
        self._on_poll, self._hard_cap = on_poll, hard_cap
        self._peaks_matter, self._forks_work = peaks_matter, child.CAN_FORK
        self._warm_process, self.has_worker = SHARED.get() or WarmProcess(), False
        self._worker: Worker | None = None
        self._functions: dict[SolverInfo, tuple[PickledFunction, Origin]] = {}
        self._recipes: dict[Hashable, LoadRecipe | None] = {}  # None if the warm-up failed.
        self._warm: set[Hashable] = set()  # In the kept worker.

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()
        if self._warm_process is not SHARED.get():
            self._warm_process.close()

    def _dismiss(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        self._warm.clear()

    def _running_worker(self) -> Worker:
        if not (self._worker and self._worker.is_running()):
            self._dismiss()
            self._worker = Worker(self.cancel, self._on_poll)
        return self._worker

    def pack(self, info: SolverInfo) -> tuple[PickledFunction | None, Origin]:
        """Pickle a function once, so that all its runs here use the same version."""
        if info.function is None:
            return None, self.origin
        if info not in self._functions:
            text = "" if info.name in TABLE else definition(info.function, info.name)
            self._functions[info] = pickled_function(info), replace(self.origin, definition=text)
        return self._functions[info]

    def measure(
        self,
        problem: Problem,
        solver: Solver,
        control: Control,
        on_sample: OnSample | None = None,
        *,
        keeps_state: bool = False,
    ) -> Run:
        """Run one solver. A function's plan has only a trivial bound until `with_proofs`.

        A function starts afresh each time, unless it ``keeps_state``.
        """
        info = solver_info(solver)
        function, origin = self.pack(info)
        # Totals that are too large are the caller's fault, not a crash of the worker.
        integers.to_int64(problem, integers.budget_digits(problem), sizes_up=False)
        cap = int(min(available_memory(), math.inf if control.ram_cap is None else control.ram_cap))
        given = problem if function else Problem(problem.memory, problem.runtime, problem.budget)
        job = Job(given, info.name, control, cap if self._hard_cap else None, function)
        if function is None:
            worker = self._running_worker()
        elif keeps_state or not (self._peaks_matter or self._forks_work):
            worker, job = self._kept_worker(info, job._replace(keeps_state=keeps_state), cap)
        else:
            worker, job = self._clean_worker(info, job, cap)
        history = History(on_sample)
        try:
            end = worker.run(job, cap, history)
            self.has_worker = worker.is_running() and end.outcome is not Outcome.OUT_OF_MEMORY
        finally:
            child.pause_background(False)
            if worker is not self._worker:
                worker.close()
        has_output = (function and history.samples) or end.outcome is Outcome.CRASHED
        printed = worker.transcript.text() if has_output else ""
        # Only on Linux can a worker give back its memory and reset its peak, and even there not
        # after a failed allocation: what the heap then keeps would hide a later run's memory.
        if worker is self._worker and (
            not self.has_worker or (self._peaks_matter and not self._hard_cap)
        ):
            self._dismiss()

        peak = end.peak_bytes
        samples = history.close(end.seconds, peak, end.outcome is Outcome.DONE)
        if end.outcome is Outcome.DONE and peak > cap:
            # The hard cap counts new memory only, and not pages that were reserved before.
            end = end._replace(outcome=Outcome.OUT_OF_MEMORY)
        memory, runtime, solution = None, end.value, None
        if end.plan is not None:
            memory, runtime = integers.totals(problem, end.plan)
            if end.proof:
                solution = Solution(problem, info.name, end.plan, memory, runtime, *end.proof)
            elif integers.fits(problem, end.plan):
                solution = integers.unproved(problem, info.name, end.plan)
        return Run(
            problem,
            info.name,
            end.outcome,
            seconds=end.seconds,
            peak_bytes=peak,
            samples=samples,
            solution=solution,
            memory=memory,
            runtime_saved=runtime,
            message=_message(job, info, end, cap, printed),
            ram_cap=control.ram_cap,
            time_limit=control.time_limit,
            cells=control.cells,
            threads=control.threads if info.uses_threads else 1,
            is_saved=end.plan,
            printed=printed,
            origin=origin,
        )

    def _clean_worker(self, info: SolverInfo, job: Job, cap: int) -> tuple[Worker, Job]:
        """A worker in which no function has been called, and the job as it needs it."""
        key = _warm_up_key(info, job.problem)
        if key not in self._recipes:
            with closing(
                self._warm_process.clean_worker(job, info, self.cancel, self._on_poll)
            ) as trial:
                self._recipes[key] = self._warm_up(trial, job, cap)
        job = job._replace(recipe=self._recipes[key])
        worker = self._warm_process.clean_worker(job, key, self.cancel, self._on_poll)
        self._forks_work = worker.is_forked
        return worker, job._replace(touches_pages=worker.is_forked and self._peaks_matter)

    def _kept_worker(self, info: SolverInfo, job: Job, cap: int) -> tuple[Worker, Job]:
        """The worker that is kept between runs, warmed up by a call of its own."""
        key, worker = _warm_up_key(info, job.problem), self._running_worker()
        has_failed = key in self._recipes and self._recipes[key] is None
        if key not in self._warm and not has_failed:
            self._recipes[key] = self._warm_up(worker, job, cap)
            self._warm.add(key)
        return self._running_worker(), job._replace(recipe=self._recipes[key])

    def _warm_up(self, worker: Worker, job: Job, cap: int) -> LoadRecipe | None:
        room = min(available_memory(), cap + _LOADING_BYTES) if self._hard_cap else None
        trial = job._replace(problem=functions.miniature(job.problem), hard_cap=room)
        return worker.warm_up(trial, cap)

    def with_proofs(self, runs: Sequence[Run]) -> list[Run]:
        """Give the runs of one problem the best plan and bound known, asking `core` if need be."""
        plans = [run.solution for run in runs if run.solution]
        is_settled = any(plan.status is Status.OPTIMAL or plan.solver == "core" for plan in plans)
        if not (is_settled or self.cancel.is_set() or all(r.runtime_saved is None for r in runs)):
            reference = self.measure(runs[0].problem, "core", functions.proof_control())
            plans += [reference.solution] if reference.solution else []
        if not plans:
            return list(runs)
        proof = min(plans, key=lambda plan: (plan.status is not Status.OPTIMAL, plan.bound))
        best = Best(max(plan.runtime_saved for plan in plans), proof.status is Status.OPTIMAL)
        return [
            replace(
                run, solution=run.solution and integers.tightened(run.solution, proof), best=best
            )
            for run in runs
        ]


def _warm_up_key(info: SolverInfo, problem: Problem) -> tuple[object, ...]:
    """A function is warmed up once for each set of types, as numba compiles for each."""
    return info, problem.memory.dtype, problem.runtime.dtype, type(problem.budget)


def _message(job: Job, info: SolverInfo, end: Finished, cap: int, printed: str) -> str:
    """A phrase to follow the solver's name, and then a function's traceback."""
    problem, control, words = job.problem, job.control, [end.message]
    if end.outcome is Outcome.OUT_OF_MEMORY:
        words = [_shortage(problem, info, control, cap)]
    elif end.outcome is Outcome.TIMED_OUT and not end.message:
        words = [f"needs more than its time limit of {format_seconds(control.time_limit or 0)}"]
    is_too_large = end.outcome in (Outcome.OUT_OF_MEMORY, Outcome.TIMED_OUT)
    is_unrounded = info.form.is_textbook and control.cells is None
    if is_too_large and is_unrounded and (exact := needs.exact_cells(problem)) > _MANY_CELLS:
        words.append(f"had a capacity of up to {exact:,} cells, and cells= gives it fewer")
    if question := functions.question_after(info.form, end.message):
        words = [f"{end.message}. {question}"]
    if job.function and end.plan is not None:
        if not integers.fits(problem, end.plan):
            words.append(functions.overspending(problem, end.plan))
        words.append(functions.miscount(problem, end.plan, end.value))
        cells = needs.torch_cells(problem)
        if (
            info.form.is_pytorchs
            and control.cells is None
            and cells < needs.exact_cells(problem) - 1
        ):
            words.append(f"had torch.compile's scale, whose grid gives the budget {cells:,} cells")
    if job.function and (end.plan is not None or end.value is not None):
        words.append(_COLD if job.recipe is None else _COMPILED if end.has_compiled else "")
    if any(len(name) == 1 for name, role in info.form.roles if role in (Role.WEIGHTS, Role.VALUES)):
        words.append(f"was given {info.form.reading}")  # Some courses use v for the volumes.
    if printed and end.outcome is Outcome.DONE:
        first, more, _ = printed.lstrip().partition("\n")
        words.append(f"printed {first[:60]!r}" + (" and more" if more or first[60:] else ""))
    where = users_traceback(end.stack, was_stopped=end.outcome is Outcome.TIMED_OUT)
    return "; it ".join(filter(None, words)) + where


def _shortage(problem: Problem, info: SolverInfo, control: Control, cap: int) -> str:
    """Say what a grid solver needed. Its peak says little when an allocation is refused."""
    limit = "its share of this machine's free memory"
    if cap == control.ram_cap:
        limit = f"its RAM cap of {format_size(cap)}"
    needed = info.bytes_for(needs.shape(problem, control.cells)) or 0
    if info.uses_grid and needed > cap:
        return f"needs {format_size(needed)}, which is more than {limit}"
    return f"needs more than {limit}"
