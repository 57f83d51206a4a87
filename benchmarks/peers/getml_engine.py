"""Starts getML's engine for one run, so that its CPU time and memory can be counted."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import getml
import psutil
from usage import get_peak_megabytes


def measure_usage() -> tuple[float, float]:
    """The engine's CPU seconds and peak megabytes."""
    processes = psutil.Process().children(recursive=True)
    return sum(sum(each.cpu_times()[:2]) for each in processes), sum(get_peak_megabytes(each.pid) for each in processes)


@contextmanager
def launch_engine() -> Iterator[Callable[[], tuple[float, float]]]:
    if getml.engine.is_monitor_alive():
        raise RuntimeError("A getML engine is already running. Shut it down, as the benchmark starts its own.")
    with tempfile.TemporaryDirectory() as home:
        getml.engine.launch(allow_push_notifications=False, home_directory=home, launch_browser=False, quiet=True)
        try:
            getml.engine.set_project("benchmark")
            yield measure_usage
        finally:
            getml.engine.shutdown()
