"""Formats the report's numbers, dates and cell values."""

from datetime import date, datetime
from decimal import Decimal

from duckrt.common.number_text import MAX_FIXED_POINT, MIN_FIXED_POINT, format_quantity

DISPLAYED_DIGITS = 3
EXTRA_DIGIT_BELOW = 0.01
MIN_FIXED_DECIMALS = 1e-4
TICK_SUFFIXES = {1e12: "tn", 1e9: "bn", 1e6: "m", 1e3: "k"}
MISSING_TEXT = "–"


def format_number(value: float | None) -> str:
    """Trailing zeros are kept, so that the scores in one column align."""
    if value is None:
        return MISSING_TEXT
    magnitude = abs(value)
    if value and not MIN_FIXED_DECIMALS <= magnitude < MAX_FIXED_POINT:
        return format_quantity(value) if magnitude >= MIN_FIXED_POINT else "0"
    decimal_count = DISPLAYED_DIGITS
    if magnitude >= 10:
        decimal_count = max(DISPLAYED_DIGITS - len(f"{magnitude:.0f}"), 0)
    elif 0 < magnitude < EXTRA_DIGIT_BELOW:
        decimal_count += 1
    return f"{value:,.{decimal_count}f}"


def format_tick(value: float) -> str:
    for unit, suffix in TICK_SUFFIXES.items():
        if abs(value) >= unit:
            return f"{value / unit:.4g}{suffix}"
    return format_quantity(value)


def format_date(value: date) -> str:
    """Such as 1 Jun 2024, with the time of day unless it is midnight."""
    time_text = f", {value:%H:%M}" if isinstance(value, datetime) and (value.hour or value.minute) else ""
    return f"{value.day} {value:%b %Y}{time_text}"


def format_anchor(anchor: datetime | None) -> str:
    return "held-out rows" if anchor is None else format_date(anchor)


def format_cell(value: object) -> str:
    """An integer may be an identifier, so it gets no separators."""
    if value is None:
        return MISSING_TEXT
    if isinstance(value, date):
        return format_date(value)
    if isinstance(value, float):
        return format_quantity(value)
    return str(value).lower() if isinstance(value, bool) else f"{value:f}" if isinstance(value, Decimal) else str(value)
