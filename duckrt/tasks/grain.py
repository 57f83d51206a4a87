"""Detects the grain of a table that has rows once a day, week or month, and aligns intervals to that grain."""

import re
from dataclasses import dataclass

import numpy as np

from duckrt.common.timestamps import MICROS_PER_DAY, Interval
from duckrt.tasks.daily_counts import DailyCounts

MEAN_MONTH_MICROS = 2_629_800_000_000  # a twelfth of 365.25 days
MONTH_COUNTS = (1, 3, 6, 12)
DAY_COUNTS = (1, 7, 14)
INSPECTED_DAY_COUNT = 120  # only the latest days are read, since a table's grain can change
MIN_PERIOD_COUNT = 4
MIN_DAY_SIZE = 0.25  # of a typical day's row count; a smaller day may be a mistyped date
# The smallest of such days are ignored, up to this fraction of the rows, or this many rows.
MAX_IGNORED_FRACTION = 0.005
MAX_IGNORED_ROWS = 10
MIN_CONSECUTIVE_FRACTION = 0.9  # of the periods with rows
MIN_CONSECUTIVE_DAY_FRACTION = 0.6  # allows for weekends and holidays
MAX_MONTHLY_JITTER = 4 * MICROS_PER_DAY  # such as that of the last business day
MAX_WEEKLY_JITTER = MICROS_PER_DAY
MONTH_ROUNDING_TOLERANCE = 0.1  # so that 28 to 33 days are a month, and 90 days a quarter

_MONTHS_PATTERN = re.compile(r"(?:(\d+) years?)? ?(?:(\d+) months?)?")


@dataclass(frozen=True)
class Grain:
    """The rows of period i become visible from `min_offset` to `max_offset` after its start.

    Period i starts i × `month_count` months or i × `day_count` days after the epoch, plus `phase` months.
    """

    month_count: int  # 0 for a grain in days
    day_count: int  # 0 for a grain in months
    min_offset: int = 0
    max_offset: int = 0
    phase: int = 0

    @property
    def micros(self) -> int:
        """The mean length of a period."""
        return self.month_count * MEAN_MONTH_MICROS + self.day_count * MICROS_PER_DAY

    @property
    def is_daily(self) -> bool:
        return self.day_count == 1

    def find_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the latest period that has begun to be visible at each of `times`."""
        if self.day_count:
            return (times - self.min_offset) // self.micros
        return (_to_months(times - self.min_offset) - self.phase) // self.month_count

    def contains_times(self, times: np.ndarray) -> np.ndarray:
        """Return whether each of `times` is one at which a period's rows become visible."""
        periods = self.find_periods(times)
        starts = periods * self.micros if self.day_count else _from_months(periods * self.month_count + self.phase)
        return times <= starts + self.max_offset

    def build_interval(self, period_count: int) -> Interval:
        """Return an interval whose windows each hold exactly `period_count` periods."""
        unit = "month" if self.month_count else "day"
        count = period_count * (self.month_count or self.day_count)
        text = f"{count} {unit}{'' if count == 1 else 's'}"
        if self.day_count:
            return Interval(text, count * MICROS_PER_DAY)
        return MonthlyInterval(text, count * 30 * MICROS_PER_DAY, self.min_offset, self.max_offset)


@dataclass(frozen=True)
class MonthlyInterval(Interval):
    """Whole months, over rows that are visible from `min_offset` to `max_offset` after the start of a month.

    A shifted time is clamped between the rows of two consecutive months: 30 April minus a month is 31 March.
    """

    min_offset: int
    max_offset: int

    def build_shift_sql(self, timestamp_sql: str, multiplier: str | int = 1) -> str:
        month_start_sql = f"epoch_us(date_trunc('month', make_timestamp({timestamp_sql} - ({self.min_offset}))))"
        month_sql = super().build_shift_sql(month_start_sql, multiplier)
        lower_sql = f"{month_sql} + ({self.max_offset})"
        upper_sql = f"epoch_us(make_timestamp({month_sql}) + INTERVAL 1 MONTH) + ({self.min_offset - 1})"
        return (
            f"(CASE WHEN ({multiplier}) = 0 OR {timestamp_sql} IS NULL THEN {timestamp_sql} "
            f"ELSE least(greatest({super().build_shift_sql(timestamp_sql, multiplier)}, {lower_sql}), {upper_sql}) END)"
        )


@dataclass(frozen=True)
class MonthEndInterval(Interval):
    """Whole months, counted from times that are `lead_micros` before the start of a month."""

    lead_micros: int

    def build_shift_sql(self, timestamp_sql: str, multiplier: str | int = 1) -> str:
        return f"({super().build_shift_sql(f'{timestamp_sql} + {self.lead_micros}', multiplier)} - {self.lead_micros})"


def _to_months(times: np.ndarray) -> np.ndarray:
    return np.asarray(times).astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _from_months(months: np.ndarray) -> np.ndarray:
    return np.asarray(months).astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)


def _compute_typical_row_count(counts: DailyCounts) -> int:
    """Return the row count of the day of the median row, which days with a few mistyped dates do not lower."""
    row_counts = np.sort(counts.row_count)
    return int(row_counts[np.searchsorted(np.cumsum(row_counts), row_counts.sum() / 2)])


def detect_grain(counts: DailyCounts) -> Grain | None:
    """Return None unless nearly every recent period has rows, all at the same position in the period."""
    if len(counts) < MIN_PERIOD_COUNT:
        return None
    recent = counts[-INSPECTED_DAY_COUNT:]
    order = np.argsort(recent.row_count, kind="stable")
    row_counts = recent.row_count[order]
    max_ignored_rows = max(MAX_IGNORED_FRACTION * row_counts.sum(), MAX_IGNORED_ROWS)
    is_small = row_counts < MIN_DAY_SIZE * _compute_typical_row_count(recent)
    recent = recent[np.sort(order[~(is_small & (np.cumsum(row_counts) <= max_ignored_rows))])]
    times = np.unique(np.concatenate([recent.first_time, recent.last_time]))
    candidates = [_fit_daily_grain(times, day_count) for day_count in DAY_COUNTS]
    candidates += [_fit_monthly_grain(times, month_count) for month_count in MONTH_COUNTS]
    for grain in filter(None, candidates):
        periods = np.unique(grain.find_periods(times))
        min_fraction = MIN_CONSECUTIVE_DAY_FRACTION if grain.is_daily else MIN_CONSECUTIVE_FRACTION
        if len(periods) >= MIN_PERIOD_COUNT and (np.diff(periods) == 1).mean() >= min_fraction:
            return grain
    return None


def _fit_daily_grain(times: np.ndarray, day_count: int) -> Grain | None:
    period_micros = day_count * MICROS_PER_DAY
    origin = times[0] - period_micros // 2
    offsets = (times - origin) % period_micros + origin % period_micros
    max_jitter = 0 if day_count == 1 else MAX_WEEKLY_JITTER
    return Grain(0, day_count, int(offsets.min()), int(offsets.max())) if np.ptp(offsets) <= max_jitter else None


def _fit_monthly_grain(times: np.ndarray, month_count: int) -> Grain | None:
    """Measure each time from the start of its own month or of the nearest month, whichever varies less."""
    months = min(
        (_to_months(times), _to_months(times + MEAN_MONTH_MICROS // 2)),
        key=lambda months: np.ptp(times - _from_months(months)),
    )
    offsets = times - _from_months(months)
    phases = np.unique(months % month_count)
    if np.ptp(offsets) > MAX_MONTHLY_JITTER or len(phases) > 1:
        return None
    return Grain(month_count, 0, int(offsets.min()), int(offsets.max()), int(phases[0]))


def merge_grains(grains: set[Grain | None]) -> Grain | None:
    """Return the coarsest of `grains`, or None unless every table has a grain."""
    known = sorted(filter(None, grains), key=lambda grain: (grain.micros, grain.max_offset))
    return known[-1] if known and None not in grains else None


def count_whole_periods(interval: Interval, grain: Grain) -> int | None:
    """Return the length of `interval` in periods, or None if that is not a whole number."""
    month_count = get_month_count(interval)
    if grain.day_count:
        return None if month_count or interval.micros % grain.micros else interval.micros // grain.micros
    periods = (month_count * MEAN_MONTH_MICROS or interval.micros) / grain.micros
    tolerance = 0 if month_count else MONTH_ROUNDING_TOLERANCE * max(periods, 1) ** 0.5
    return round(periods) if round(periods) and abs(periods - round(periods)) <= tolerance else None


def align_interval(interval: Interval, grain: Grain | None, origin: int | None) -> Interval:
    """Return `interval` with shifts that follow `grain`, or follow month ends if `origin` is the end of a month."""
    if grain and grain.month_count and (period_count := count_whole_periods(interval, grain)):
        return grain.build_interval(period_count)
    if origin is None or not get_month_count(interval):
        return interval
    lead_micros = int(_from_months(_to_months(np.array(origin)) + 1)) - origin
    # Daily rows that are dated at midnight complete a month at the start of its last day.
    max_lead_micros = MICROS_PER_DAY - grain.max_offset % MICROS_PER_DAY if grain and grain.is_daily else 1
    return MonthEndInterval(interval.text, interval.micros, lead_micros) if lead_micros <= max_lead_micros else interval


def get_month_count(interval: Interval) -> int:
    """Return 0 unless `interval` is a whole number of calendar months."""
    match = _MONTHS_PATTERN.fullmatch(interval.text)
    return 12 * int(match[1] or 0) + int(match[2] or 0) if match else 0
