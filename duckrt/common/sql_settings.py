"""The DuckDB settings that change the value of an expression."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from duckrt.common.sql_text import join_with_commas, quote_literal

SqlSettings = dict[str, str]  # name -> value as text

# The values in the workspace and on the planner's connection.
DEFAULT_SETTINGS: SqlSettings = {
    "TimeZone": "UTC",
    "Calendar": "gregorian",
    "default_collation": "",
    "default_order": "ASCENDING",
    "default_null_order": "NULLS_LAST",
    "ieee_floating_point_ops": "true",
    "integer_division": "false",
}
TIME_SETTINGS = ("TimeZone", "Calendar")
DIVISION_SETTING = "integer_division"  # applied by the parser, so the planner rewrites `/` as `//`

_UTC_NAMES = ("utc", "uct", "gmt", "gmt0", "gmt+0", "gmt-0", "greenwich", "universal", "zulu")


def build_current_settings_sql() -> str:
    """Return a JSON object with the session's value of each of DEFAULT_SETTINGS."""
    entries = (f"'{name}', current_setting('{name}')::VARCHAR" for name in DEFAULT_SETTINGS)
    return f"json_object({join_with_commas(entries)})"


def select_changed_settings(settings: SqlSettings) -> SqlSettings:
    """Return the `settings` that differ from DEFAULT_SETTINGS."""
    return {
        name: value
        for name, value in settings.items()
        if value != DEFAULT_SETTINGS[name]
        and not (name == "TimeZone" and value.lower().removeprefix("etc/") in _UTC_NAMES)
    }


def build_set_sql(name: str, value: str) -> str:
    return f"SET {name} = {quote_literal(value)}"


@contextmanager
def apply_settings(execute: Callable[[str], object], settings: SqlSettings) -> Iterator[None]:
    """Apply `settings` through `execute` inside the block, and then restore DEFAULT_SETTINGS.

    Some settings are global by default, and would then change the statements of other cursors.
    """
    try:
        for name, value in settings.items():
            execute(build_set_sql(f"SESSION {name}", value))
        yield
    finally:
        for name in settings:
            execute(build_set_sql(f"SESSION {name}", DEFAULT_SETTINGS[name]))
