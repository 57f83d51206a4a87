"""Formats the `reason` of rt_explain: a statement of the value, then the typical value, then the direction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from duckrt.common.number_text import format_percentage, format_quantity
from duckrt.tasks.query import PredictionQuery, TaskType

MAX_QUOTED_CHARACTERS = 80
MIN_WHOLE_DAYS = 10  # from this age on, fractions of a day are rounded off


class ValueFormat(Enum):
    NUMBER = auto()
    FRACTION = auto()
    DAYS = auto()
    TEXT = auto()
    VERBATIM = auto()  # dates, booleans and numeric codes
    INDICATOR = auto()  # 'true' or 'false', each with a statement of its own


@dataclass(frozen=True)
class Phrase:
    """A statement of a value. It has no placeholders, so braces in users' names stay text."""

    prefix: str
    suffix: str = ""
    value_format: ValueFormat = ValueFormat.NUMBER
    # Complete statements for particular values, such as "0", or None for a missing value.
    statements: Mapping[str | None, str] = field(default_factory=dict)
    below_typical: "Phrase | None" = None  # replaces this phrase for a number that is at most the typical one

    @classmethod
    def from_subject(cls, subject: str, value_format: ValueFormat = ValueFormat.NUMBER) -> "Phrase":
        return cls(f"{subject} is ", "", value_format, {None: f"{subject} is unknown"})

    @classmethod
    def from_description(cls, description: str, value_format: ValueFormat = ValueFormat.NUMBER) -> "Phrase":
        """`description` starts with duckrt's own words, never with a user's name."""
        return cls.from_subject(description[0].upper() + description[1:], value_format)

    def format_value(self, value: str) -> str:
        if self.value_format is ValueFormat.TEXT:
            text = " ".join(value.split())
            return f"'{text if len(text) <= MAX_QUOTED_CHARACTERS else text[: MAX_QUOTED_CHARACTERS - 1] + '…'}'"
        if self.value_format in (ValueFormat.VERBATIM, ValueFormat.INDICATOR):
            return value
        try:
            number = float(value)
        except ValueError:  # text that holds a formatted number, such as $1,200.50
            return value
        if self.value_format is ValueFormat.FRACTION:
            return format_percentage(number)
        if self.value_format is ValueFormat.DAYS and abs(number) >= MIN_WHOLE_DAYS:
            number = round(number, 0)
        return format_quantity(number)

    def build_statement(self, value: str | None) -> str:
        if value is None or value in self.statements:
            return self.statements[value]
        text = self.format_value(value)
        if self.value_format is ValueFormat.DAYS:
            text += " day" if text == "1" else " days"
        return f"{self.prefix}{text}{self.suffix}"

    def build_comparison(self, value: str | None, typical_value: str | None) -> str:
        if typical_value is None:
            return ""
        typical_text = self.format_value(typical_value)
        if value is not None and self.format_value(value).lower() == typical_text.lower():
            return " (as is typical)"
        if self.value_format is ValueFormat.INDICATOR:
            return "" if value is None else " (not typical)"
        if self.value_format is ValueFormat.DAYS and value is None:
            typical_text += " days ago"
        return f" ({typical_text} is typical)"


def describe_directions(query: PredictionQuery) -> tuple[str, str]:
    """Return what a negative effect does, and what a positive one does."""
    if query.predicts_time:
        return "makes the predicted date earlier", "makes the predicted date later"
    quantities = {TaskType.REGRESSION: "prediction", TaskType.RANKING: "score"}
    quantity = quantities.get(query.task_type, "probability")
    return f"lowers the {quantity}", f"raises the {quantity}"


def build_reason(phrase: Phrase, value: str | None, typical_value: str | None, direction: str) -> str:
    if phrase.below_typical and value and typical_value and float(value) <= float(typical_value):
        phrase = phrase.below_typical
    return f"{phrase.build_statement(value)}{phrase.build_comparison(value, typical_value)}, which {direction}."
