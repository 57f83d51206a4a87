"""Limits torch and BLAS to one thread while a call runs.

A call uses its cores through `common.parallel`. The libraries' own threads would exceed that budget, and the order in
which they add floating-point numbers depends on their count.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_is_in_call: ContextVar[bool] = ContextVar("is_in_call", default=False)
_thread_state = threading.local()
_call_count = 0
_host_torch_thread_count = 0  # the host program's setting, or 0 if no running call has changed it
_blas_limits = ExitStack()  # closing it restores the host program's settings


@cache
def _find_blas_libraries(has_scipy_blas: bool) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only when SciPy has loaded its own copy of BLAS."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit the loaded BLAS libraries, and enable `apply_thread_limit`. The last call to exit restores both."""
    global _call_count, _host_torch_thread_count
    with _lock:
        _blas_limits.enter_context(_find_blas_libraries("scipy.special" in sys.modules).limit(limits=1))
        _call_count += 1
    token = _is_in_call.set(True)
    try:
        yield
    finally:
        _is_in_call.reset(token)
        _thread_state.is_limited = False
        with _lock:
            _call_count -= 1
            if not _call_count:
                _blas_limits.close()
                if _host_torch_thread_count:
                    sys.modules["torch"].set_num_threads(_host_torch_thread_count)
                    _host_torch_thread_count = 0


def apply_thread_limit() -> None:
    """Call on each thread before it runs torch. It has no effect outside `limit_library_threads`."""
    global _host_torch_thread_count
    if not _is_in_call.get() or getattr(_thread_state, "is_limited", False):
        return
    import torch

    with _lock:
        # The getter also initializes torch for this thread, which would otherwise reset the limit later.
        current_count = torch.get_num_threads()
        _host_torch_thread_count = _host_torch_thread_count or current_count
        torch.set_num_threads(1)
    _thread_state.is_limited = True


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    """Give this thread's operators `thread_count` threads, for training steps, which cannot run as parallel tasks."""
    import torch

    apply_thread_limit()
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
