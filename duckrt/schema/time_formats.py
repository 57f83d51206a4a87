"""Derives strptime formats from examples of dates in text."""

import re

from duckrt.schema.time_encodings import MONTH_ABBREVIATIONS, TimeGrain

# The possible orders of a date's fields, for those that the spelling does not identify.
FIELD_ORDERS = ("dmy", "mdy", "ymd")
MIN_DISTINCT_DAY_COUNT = 13

_WEEKDAY_ABBREVIATIONS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?<!\d)\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?(?P<meridiem>\s*[ap]m\b)?"
    r"(?P<offset>\s*[+-]\d\d(:?\d\d)?$|\s+[+-]\d{4}\b)?",
    re.IGNORECASE,
)
_COMPACT_PATTERN = re.compile(r"\d{8}(?P<separator>[T _])\d{4}(?P<seconds>\d\d)?(?P<zone>Z?)")
_WEEK_PATTERN = re.compile(r"\d{4}(?P<separator>[- ]?[Ww])\d\d?")
_ORDINAL_SUFFIX_PATTERN = re.compile(r"(?<=\d)(st|nd|rd|th)\b", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"\d+|[A-Za-z]+|.", re.DOTALL)
# Any other word, such as the abbreviation of a time zone, would change the time if it were ignored.
_LITERAL_WORDS = frozenset({"t", "z", "utc", "gmt", "at", "of", "m"})
_CODES_BY_FIELD = {"d": "%d", "m": "%m", "y": "%y"}
_TIME_PLACEHOLDER = "\0"
_NUMBER_PLACEHOLDER = "\1"


def derive_formats(examples: list[str], field_order: str) -> tuple[str, ...]:
    """Return the formats that read `examples` in `field_order`. An example that is not a date contributes none."""
    formats = set()
    for example in examples:
        if text_format := _derive_format(example.strip(), field_order):
            formats |= {text_format, text_format.replace("%b", "%B")}  # May is both
    # %Y also matches two digits, so the formats with %y come first.
    return tuple(sorted(formats, key=lambda text_format: ("%y" not in text_format, text_format)))


def get_formats_grain(formats: tuple[str, ...]) -> TimeGrain:
    """Return the finest grain that one of `formats` has."""
    grains_by_code = {
        "%H": TimeGrain.INSTANT,
        "%I": TimeGrain.INSTANT,
        "%d": TimeGrain.DAY,
        "%j": TimeGrain.DAY,
        "%V": TimeGrain.WEEK,
        "%m": TimeGrain.MONTH,
        "%b": TimeGrain.MONTH,
        "%q": TimeGrain.QUARTER,
    }
    codes = "".join(formats)
    return next((grain for code, grain in grains_by_code.items() if code in codes), TimeGrain.YEAR)


def is_year_field_plausible(year_count: int, day_count: int) -> bool:
    """In dates such as 31-05-24, the day is the field with many distinct values, and the year the one with few."""
    return day_count >= max(MIN_DISTINCT_DAY_COUNT, 2 * year_count)


def _derive_format(example: str, field_order: str) -> str | None:
    if match := _WEEK_PATTERN.fullmatch(example):
        return f"%G{match['separator']}%V"
    if match := _COMPACT_PATTERN.fullmatch(example):
        return f"%Y%m%d{match['separator']}%H%M{'%S' if match['seconds'] else ''}{match['zone']}"
    example = _ORDINAL_SUFFIX_PATTERN.sub("", example)
    time_match = _TIME_OF_DAY_PATTERN.search(example)
    if time_match is None:
        return _derive_date_format(example, field_order)
    date_text = example[: time_match.start()] + _TIME_PLACEHOLDER + example[time_match.end() :]
    date_format = _derive_date_format(date_text, field_order)
    return date_format and date_format.replace(_TIME_PLACEHOLDER, _derive_time_format(time_match))


def _derive_time_format(match: re.Match[str]) -> str:
    def format_suffix(group: str, code: str) -> str:
        return "" if not match[group] else f" {code}" if match[group][0].isspace() else code

    hour_code = "%I" if match["meridiem"] else "%H"
    seconds_format = format_suffix("seconds", ":%S") + format_suffix("fraction", ".%f")
    return f"{hour_code}:%M{seconds_format}{format_suffix('meridiem', '%p')}{format_suffix('offset', '%z')}"


def _translate_token(token: str) -> str | None:
    """Return the format of one token, _NUMBER_PLACEHOLDER for a short number, or None if no date contains it."""
    if token.isdecimal():
        return _NUMBER_PLACEHOLDER if len(token) <= 2 else {4: "%Y", 8: "%Y%m%d"}.get(len(token))
    word = token.lower()
    if not (token.isascii() and token.isalpha()) or word in _LITERAL_WORDS:
        return token.replace("%", "%%")
    if word[:3] in MONTH_ABBREVIATIONS:
        return "%b"
    if word[:3] in _WEEKDAY_ABBREVIATIONS:
        return "%a" if len(word) == 3 else "%A"
    return None


def _derive_date_format(text: str, field_order: str) -> str | None:
    translations = list(map(_translate_token, _TOKEN_PATTERN.findall(text)))
    if None in translations:
        return None
    date_format = "".join(filter(None, translations))
    number_count = date_format.count(_NUMBER_PLACEHOLDER)
    fields = field_order
    if "%Y" in date_format:
        is_year_first = date_format.index("%Y") < date_format.find(_NUMBER_PLACEHOLDER)
        fields = "md" if is_year_first else fields.replace("ymd", "dm").replace("y", "")
    if "%b" in date_format or "%m" in date_format:
        fields = fields.replace("m", "")
        # With a month name, a two-digit year is last: 31-May-24 and May 31, 24.
        fields = "dy" if len(fields) == 2 else fields
    if "%d" in date_format or number_count == len(fields) - 1:  # the latter is a month, such as 2024-05
        fields = fields.replace("d", "")
    if number_count != len(fields):
        return None
    for field in fields:
        date_format = date_format.replace(_NUMBER_PLACEHOLDER, _CODES_BY_FIELD[field], 1)
    return date_format
