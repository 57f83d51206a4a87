"""Lazily filled caches that the tasks of a parallel map can share.

Any task may be the one that computes a value, so a computation must not add a notice. If it raises, nothing is cached.
"""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class OnceCache(Generic[Key, Value]):
    """Computes each key's value once. Threads that need the same key wait, and other keys are computed concurrently."""

    def __init__(self) -> None:
        self.values: dict[Key, Value] = {}
        self._locks: dict[Key, threading.Lock] = {}

    def get_or_compute(self, key: Key, compute: Callable[[], Value]) -> Value:
        with self._locks.setdefault(key, threading.Lock()):
            with suppress(KeyError):  # another thread may clear `values` at any time
                return self.values[key]
            value = compute()
            self.values[key] = value
            return value


def call_once(function: Callable[[], Value]) -> Callable[[], Value]:
    """Return a function that shares one result of `function`, for a task on which other tasks depend."""
    cache: OnceCache[None, Value] = OnceCache()
    return lambda: cache.get_or_compute(None, function)


class once_property(Generic[Value]):
    """`functools.cached_property`, with a lock for each instance.

    That class has one lock for all instances in Python 3.11, and none in later versions.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        attributes = vars(instance)  # once it has `_name`, Python no longer calls this method
        lock_name = f"_{self._name}_lock"
        with attributes.setdefault(lock_name, threading.Lock()):
            if self._name not in attributes:
                attributes[self._name] = self._compute(instance)
        attributes.pop(lock_name, None)  # a lock cannot be copied or pickled
        return attributes[self._name]
