"""The calendar cycles that a series of equal windows can show."""

from duckrt.common.timestamps import MICROS_PER_DAY

DAY = float(MICROS_PER_DAY)
WEEK = 7 * DAY
YEAR = 365.25 * DAY
CYCLE_NAMES = {DAY: "day", WEEK: "week", YEAR: "year"}
MIN_WINDOWS_PER_CYCLE = 1.9


def list_cycles(window_length: float, history_length: float) -> list[float]:
    """Return the periods that hold several windows and that the history covers, in ascending order."""
    shortest = MIN_WINDOWS_PER_CYCLE * window_length
    return [period for period in CYCLE_NAMES if shortest <= period <= history_length + window_length / 2]
