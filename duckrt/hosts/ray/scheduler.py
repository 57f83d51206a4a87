"""Runs one Ray task for each part, with bounded concurrency and bounded retries."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from duckrt.common.errors import DuckrtError

MAX_RETRIES = 3
MAX_REASON_LENGTH = 200


def iter_task_results(
    ray: ModuleType, submit_task: Callable[[int], Any], part_count: int, worker_count: int
) -> Iterator[Any]:
    """Yield each part's result in order of completion. `submit_task(part_index)` returns Ray's object reference.

    The tasks must have max_retries=0. With any other value, Ray retries a task that its memory monitor kills
    without counting against max_retries. So the retries are counted here.
    """
    pending = deque(range(part_count))
    running: dict[Any, int] = {}
    retry_counts: Counter[int] = Counter()
    try:
        while pending or running:
            while pending and len(running) < worker_count:
                part_index = pending.popleft()
                running[submit_task(part_index)] = part_index
            (reference,), _ = ray.wait(list(running))
            part_index = running.pop(reference)
            try:
                result = ray.get(reference)
            except ray.exceptions.RayError as error:
                if not _is_retryable(ray, error) or retry_counts[part_index] == MAX_RETRIES:
                    raise
                retry_counts[part_index] += 1
                pending.append(part_index)
            else:
                yield result
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, DuckrtError):
            raise DuckrtError(str(cause)) from None
        reason = str(cause).strip().partition("\n")[0][:MAX_REASON_LENGTH].rstrip(".")
        raise DuckrtError(
            f"A part failed: {type(cause).__name__}: {reason}. Check that every node has duckrt and enough memory; "
            "fewer workers need less."
        ) from error
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _is_retryable(ray: ModuleType, error: Exception) -> bool:
    """Retry the loss of a worker or node, but not an exception from the task's code, or a cancellation."""
    return not isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.TaskCancelledError)
