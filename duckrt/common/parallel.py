"""An ordered, nestable parallel map, within the thread budget of the current call.

A result must not depend on the thread count. So callers divide their work by the data alone, and a task's side effects
go through `run_in_order`. Outside a call, such as in pretraining, the tasks run one by one on the calling thread.

Threads help only where the GIL is released: in DuckDB, torch, LightGBM, and numpy operations on large arrays.
"""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, overload

Item = TypeVar("Item")
Result = TypeVar("Result")
Second = TypeVar("Second")
Third = TypeVar("Third")

_END = object()


@dataclass
class _Task:
    """One call of the mapped function."""

    function: Callable[[], Any]
    path: str  # its index in each enclosing map, which identifies it at any thread count
    counter: Iterator[int] = field(default_factory=itertools.count)  # numbers its own maps and names
    effects: list[Callable[[], None]] = field(default_factory=list)
    result: Any = None
    error: BaseException | None = None

    def run(self) -> None:
        _current_task.set(self)
        try:
            self.result = self.function()
        except BaseException as error:  # the thread that called the map raises it
            self.error = error


class _Job:
    """The tasks of one map. They start in order, and none starts after one has failed."""

    def __init__(self, tasks: list[_Task], max_running_count: float) -> None:
        self.max_running_count = max_running_count
        self.pending_tasks = tasks[::-1]
        self.context = copy_context()
        self.running_count = 0
        self.is_awaited = False  # whether the thread that called the map has released its slot
        self.finished = threading.Event()


class Scheduler:
    """Runs at most `slot_count` tasks at a time, counting the thread that activates it.

    A thread that calls a map runs that map's tasks, so it never waits for a free slot, and maps nest without deadlock.
    Free slots go to the oldest map, whose tasks are the longest. A thread that waits for other threads' tasks releases
    its slot, and takes over that of the last one to finish.
    """

    def __init__(self, slot_count: int, on_idle: Callable[[], None] = lambda: None) -> None:
        """`on_idle` is called after a thread releases its slot, if at least half of the slots are then free.

        It must not raise.
        """
        self._on_idle = on_idle
        self.slot_count = slot_count
        self._free_slot_count = slot_count - 1
        self.counter = itertools.count()  # numbers the maps and names outside any task
        self._open_jobs: list[_Job] = []  # those with pending tasks, oldest first
        self._assignments: queue.SimpleQueue[tuple[_Job, _Task] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle_thread_count = 0
        self._lock = threading.Lock()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run the block's maps on this scheduler, and stop its threads afterwards."""
        token = _current_scheduler.set(self)
        try:
            yield
        finally:
            _current_scheduler.reset(token)
            for _ in self._threads:
                self._assignments.put(None)
            while self._threads:
                self._threads.pop().join()
            self._idle_thread_count = 0

    def count_busy_slots(self) -> int:
        with self._lock:
            return self.slot_count - self._free_slot_count

    def run_tasks(self, tasks: list[_Task], max_running_count: float) -> None:
        """Return when all `tasks` have finished, or when one has failed and none is running."""
        if not tasks:
            return
        job = _Job(tasks, max_running_count)
        task = None
        while True:
            with self._lock:
                if task:
                    self._finish_task(job, task)
                else:
                    self._open_jobs.append(job)
                if not job.pending_tasks:
                    job.is_awaited = job.running_count > 0
                    self._free_slot_count += job.is_awaited
                    self._assign_free_slots()
                    break
                task = self._start_task(job)
                self._assign_free_slots()
            job.context.copy().run(task.run)
        if job.is_awaited:
            self._report_idle_slots()
            job.finished.wait()

    def _report_idle_slots(self) -> None:
        if 2 * self.count_busy_slots() <= self.slot_count:
            self._on_idle()

    def _start_task(self, job: _Job) -> _Task:
        task = job.pending_tasks.pop()
        job.running_count += 1
        if not job.pending_tasks:
            self._open_jobs.remove(job)
        return task

    def _finish_task(self, job: _Job, task: _Task) -> None:
        job.running_count -= 1
        if task.error and job.pending_tasks:
            job.pending_tasks.clear()
            self._open_jobs.remove(job)

    def _assign_free_slots(self) -> None:
        while self._free_slot_count:
            job = next((job for job in self._open_jobs if job.running_count < job.max_running_count), None)
            if job is None:
                return
            if self._idle_thread_count:
                self._idle_thread_count -= 1
            else:
                # Python joins a ThreadPoolExecutor's threads before the exit handler that would cancel their call.
                thread = threading.Thread(target=self._run_assignments, name="duckrt", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the process is at its thread limit, and the callers run their own tasks
                    return
                self._threads.append(thread)
            self._free_slot_count -= 1
            self._assignments.put((job, self._start_task(job)))

    def _run_assignments(self) -> None:
        while assignment := self._assignments.get():
            self._run_assignment(*assignment)
            del assignment  # an idle thread must not keep the map's inputs and results in memory

    def _run_assignment(self, job: _Job, task: _Task) -> None:
        job.context.copy().run(task.run)
        with self._lock:
            self._finish_task(job, task)
            self._idle_thread_count += 1
            if job.is_awaited and not job.running_count:
                job.finished.set()
            else:
                self._free_slot_count += 1
                self._assign_free_slots()
        self._report_idle_slots()


_current_scheduler: ContextVar[Scheduler | None] = ContextVar("scheduler", default=None)
_current_task: ContextVar[_Task | None] = ContextVar("task", default=None)
_serial_counter = itertools.count()  # numbers the maps and names outside any call


def map_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], max_running_count: float = math.inf
) -> list[Result]:
    """Return `[function(item) for item in items]`, with the same result, notices and first error as that loop.

    `items` is consumed before any task starts, so it should yield small descriptions of the work, such as slices.
    `max_running_count` bounds the memory of large tasks. The maps inside them can still use every slot.
    """
    tasks = _create_tasks(function, iter(items))
    (_current_scheduler.get() or Scheduler(1)).run_tasks(tasks[:-1], max_running_count)
    for task in tasks:
        for effect in task.effects:
            run_in_order(effect)
        if task.error:
            raise task.error
    return [task.result for task in tasks[:-1]]


def flat_map_parallel(function: Callable[[Item], list[Result]], items: Iterable[Item]) -> list[Result]:
    """Concatenate the lists that `map_parallel` returns."""
    return list(itertools.chain.from_iterable(map_parallel(function, items)))


def round_task_count(count: int) -> int:
    """Round up to 1 or an even number, like most core counts, since a last task that runs alone leaves cores idle."""
    return count + count % 2 if count > 1 else 1


def map_slices(function: Callable[[slice], Result], length: int, max_size: int) -> list[Result]:
    """Apply `function` to even slices of range(`length`), of at most `max_size`. Length 0 gives one empty slice."""
    size = math.ceil(length / round_task_count(math.ceil(length / max_size))) if length else 1
    return map_parallel(function, [slice(start, min(start + size, length)) for start in range(0, length or 1, size)])


def _create_tasks(function: Callable[[Item], Any], items: Iterator[Item]) -> list[_Task]:
    """Return a task for each item, which has the effects of producing it, and a finished one for the end of `items`."""
    map_path = allocate_unique_suffix()
    tasks: list[_Task] = []
    while True:
        task = _Task(partial(next, items, _END), f"{map_path}_{len(tasks)}")
        tasks.append(task)
        copy_context().run(task.run)
        if task.error or task.result is _END:
            return tasks
        task.function = partial(function, task.result)


@overload
def run_parallel(first: Callable[[], Result], second: Callable[[], Second], /) -> tuple[Result, Second]: ...


@overload
def run_parallel(
    first: Callable[[], Result], second: Callable[[], Second], third: Callable[[], Third], /
) -> tuple[Result, Second, Third]: ...


def run_parallel(*functions: Callable[[], Any]) -> tuple[Any, ...]:
    """Call `functions` as the tasks of one map, and return their results."""
    return tuple(map_parallel(lambda function: function(), functions))


def run_in_order(effect: Callable[[], None]) -> None:
    """Call `effect` in the order of a serial run: inside a map, after the effects of all earlier tasks."""
    if task := _current_task.get():
        task.effects.append(effect)
    else:
        effect()


def allocate_unique_suffix() -> str:
    """Return digits and underscores that are unique in the call, and the same at any thread count."""
    if task := _current_task.get():
        return f"{task.path}_{next(task.counter)}"
    scheduler = _current_scheduler.get()
    return str(next(scheduler.counter if scheduler else _serial_counter))
