"""The exception type that users see, and helpers that build its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 12


class DuckrtError(Exception):
    """An error that the caller can fix. The message states the cause and the fix."""


class ResourceError(DuckrtError):
    """A resource such as memory was exhausted. The same call may succeed with higher limits."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists `choices` if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if close_matches := get_close_matches(name.lower(), choices_by_lowercase, n=1):
        return f"Did you mean '{choices_by_lowercase[close_matches[0]]}'?"
    if not choices_by_lowercase:
        return "There are none to choose from."
    names = list(choices_by_lowercase.values())
    ellipsis = ", ..." if len(names) > MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:MAX_LISTED_CHOICES])}{ellipsis}."


def convert_duckdb_error(error: Exception) -> DuckrtError:
    """Convert `error` to a DuckrtError without DuckDB's excerpt of the generated SQL, which the user never wrote.

    If `error` wraps a duckrt message, DuckDB's prefix is removed as well.
    """
    message = str(error).partition("\n\nLINE ")[0]
    return DuckrtError(message.split("duckrt: ", 1)[-1].strip())
