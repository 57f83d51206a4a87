"""Progress counters for one call, and the progress bar that shows them on a terminal.

The unit of work is one encoded context. Outside a call, such as in pretraining, updates are ignored.
"""

import contextlib
import shutil
import sys
import threading
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

DISPLAY_DELAY_SECONDS = 2.0  # a shorter call draws no bar
MAX_BAR_WIDTH = 100
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} contexts, {remaining} left"

# The host may have closed or removed stderr.
_STDERR_ERRORS = (OSError, ValueError, AttributeError)


@dataclass
class Progress:
    total_count: int = 0
    completed_count: int = 0
    start_time: float = field(default_factory=time.monotonic)
    encoding_start_time: float = 0.0  # of the first call to `add_total`
    encoding_seconds: float = 0.0  # spent on the completed contexts
    drawn_length: int = 0  # of the line that is on the terminal
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)  # parallel tasks update the counts

    def add_total(self, context_count: int) -> None:
        self.encoding_start_time = self.encoding_start_time or time.monotonic()
        with self._lock:
            self.total_count += context_count

    def add_completed(self, context_count: int) -> None:
        with self._lock:
            self.completed_count += context_count
        self.encoding_seconds = time.monotonic() - (self.encoding_start_time or self.start_time)

    def format_line(self, width: int) -> str:
        """Return a progress bar of at most `width` characters, or the elapsed time if there is no rate yet."""
        from tqdm import tqdm  # kept out of start-up, since a short call draws no bar

        if 0 < self.completed_count < self.total_count:
            return tqdm.format_meter(
                self.completed_count,
                self.total_count,
                self.encoding_seconds,
                ncols=width,
                prefix="duckrt",
                ascii=True,
                bar_format=BAR_FORMAT,
            )
        remaining_count = self.total_count - self.completed_count
        stage = f"encoding {remaining_count:,} contexts" if remaining_count > 0 else "working"
        elapsed = tqdm.format_interval(time.monotonic() - self.start_time)
        return f"duckrt: {stage}, {elapsed} so far"[:width]

    def draw_bar(self) -> None:
        with contextlib.suppress(*_STDERR_ERRORS):
            if time.monotonic() - self.start_time >= DISPLAY_DELAY_SECONDS and sys.stderr.isatty():
                width = min(shutil.get_terminal_size().columns, MAX_BAR_WIDTH) - 1
                self._write_line(self.format_line(width))

    def clear_bar(self) -> None:
        if self.drawn_length:
            with contextlib.suppress(*_STDERR_ERRORS):
                self._write_line("")

    def _write_line(self, line: str) -> None:
        # The trailing carriage return lets the host's next output overwrite the bar.
        sys.stderr.write(f"\r{line.ljust(self.drawn_length)}\r")
        sys.stderr.flush()
        self.drawn_length = len(line)


current_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


def add_total(context_count: int) -> None:
    """Add `context_count` to the total work of the current call, if there is one."""
    if progress := current_progress.get():
        progress.add_total(context_count)


def add_completed(context_count: int) -> None:
    """Add `context_count` to the completed work of the current call, if there is one."""
    if progress := current_progress.get():
        progress.add_completed(context_count)
