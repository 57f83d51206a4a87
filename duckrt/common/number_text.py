"""Formats numbers for people: with thousands separators, and with no exponent in the everyday range."""

import math

SIGNIFICANT_DIGITS = 3
MAX_DECIMALS_ABOVE_ONE = 2
MIN_ROUNDED_TO_INTEGER = 1000
MIN_WITH_SEPARATOR = 10_000  # so that a year has none
# Numbers outside this range are formatted in scientific notation.
MIN_FIXED_POINT = 1e-9
MAX_FIXED_POINT = 1e18


def format_quantity(number: float) -> str:
    """Such as 0.0123, 12.5, 2024 or 1,450,670."""
    magnitude = abs(number)
    if not magnitude:
        return "0"
    if not MIN_FIXED_POINT <= magnitude < MAX_FIXED_POINT:
        return f"{number:.{SIGNIFICANT_DIGITS}g}"
    if magnitude >= MIN_ROUNDED_TO_INTEGER:
        return f"{number:,.0f}" if magnitude >= MIN_WITH_SEPARATOR else f"{number:.0f}"
    decimal_count = max(SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude)), MAX_DECIMALS_ABOVE_ONE)
    return f"{number:.{decimal_count}f}".rstrip("0").removesuffix(".")


def format_percentage(fraction: float) -> str:
    """A whole percentage, with decimals only where rounding would hide a small share or its complement."""
    percentage = 100 * fraction
    distance = min(abs(percentage), abs(100 - percentage))
    if not distance or not distance < 10:
        return f"{percentage + 0.0:,.0f}%"
    decimal_count = min(max(-math.floor(math.log10(distance)), 1), SIGNIFICANT_DIGITS + 1)
    return f"{format_quantity(round(percentage, decimal_count))}%"
