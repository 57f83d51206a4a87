"""Families of DuckDB types, and the conversion of each to and from its wire type.

Values are transferred to the workspace only as BIGINT, DOUBLE or VARCHAR, so every host needs the same small transport.
"""

import re
from enum import StrEnum
from functools import cache


class TypeFamily(StrEnum):
    BOOLEAN = "boolean"
    INTEGER = "integer"
    WIDE_INTEGER = "wide integer"  # too wide for BIGINT, so its wire type is VARCHAR
    FLOAT = "float"
    TEXT = "text"
    UUID = "uuid"
    DATE = "date"
    TIMESTAMP = "timestamp"
    TIME = "time"
    INTERVAL = "interval"
    LIST = "list"
    OTHER = "other"


NUMERIC_FAMILIES = (TypeFamily.INTEGER, TypeFamily.WIDE_INTEGER, TypeFamily.FLOAT, TypeFamily.TIME, TypeFamily.INTERVAL)
DATETIME_FAMILIES = (TypeFamily.DATE, TypeFamily.TIMESTAMP)
ENCODED_TIME_FAMILIES = (TypeFamily.INTEGER, TypeFamily.WIDE_INTEGER, TypeFamily.FLOAT, TypeFamily.TEXT)
TIME_COLUMN_FAMILIES = (*DATETIME_FAMILIES, *ENCODED_TIME_FAMILIES)
KEY_FAMILIES = (TypeFamily.INTEGER, TypeFamily.WIDE_INTEGER, TypeFamily.FLOAT, TypeFamily.TEXT, TypeFamily.UUID)

# The first match applies.
_TYPE_PATTERNS = {
    TypeFamily.LIST: r".*\[\d*\]",
    TypeFamily.BOOLEAN: r"BOOLEAN",
    TypeFamily.INTEGER: r"U?(TINYINT|SMALLINT|INTEGER)|BIGINT|DECIMAL\((\d|1[0-8]), ?0\)",
    TypeFamily.WIDE_INTEGER: r"UBIGINT|U?HUGEINT|BIGNUM|DECIMAL\(\d+, ?0\)",
    TypeFamily.FLOAT: r"FLOAT|DOUBLE|DECIMAL\(.*",
    TypeFamily.TEXT: r"VARCHAR.*|ENUM\(.*",
    TypeFamily.UUID: r"UUID",
    TypeFamily.DATE: r"DATE",
    TypeFamily.TIMESTAMP: r"TIMESTAMP.*",
    TypeFamily.TIME: r"TIME|TIME_NS",
    TypeFamily.INTERVAL: r"INTERVAL",
}


@cache
def get_type_family(sql_type: str) -> TypeFamily:
    for family, pattern in _TYPE_PATTERNS.items():
        if re.fullmatch(pattern, sql_type, re.DOTALL):
            return family
    return TypeFamily.OTHER


def get_element_type(list_type: str) -> str:
    return list_type[: list_type.rindex("[")]


def get_wire_type(sql_type: str) -> str:
    """Return the type in which values of `sql_type` are transferred to the workspace and stored there."""
    family = get_type_family(sql_type)
    if family in (TypeFamily.BOOLEAN, TypeFamily.INTEGER, TypeFamily.TIME, *DATETIME_FAMILIES):
        return "BIGINT"
    return "DOUBLE" if family in (TypeFamily.FLOAT, TypeFamily.INTERVAL) else "VARCHAR"


def has_text_wire_type(sql_type: str) -> bool:
    return get_wire_type(sql_type) == "VARCHAR"


def build_to_wire_sql(value_sql: str, sql_type: str) -> str:
    """Return SQL that converts `value_sql` from `sql_type` to its wire type."""
    family = get_type_family(sql_type)
    if family is TypeFamily.DATE:  # DATE has a wider range than TIMESTAMP, so the cast can fail
        return f"epoch_us(TRY_CAST({value_sql} AS TIMESTAMP))"
    if sql_type == "TIMESTAMPTZ_NS":  # epoch_us has no overload for it
        return f"epoch_us(CAST({value_sql} AS TIMESTAMPTZ))"
    if family in (TypeFamily.TIMESTAMP, TypeFamily.TIME):
        return f"epoch_us({value_sql})"
    if family is TypeFamily.INTERVAL:
        return f"epoch({value_sql})"
    return f"CAST({value_sql} AS {get_wire_type(sql_type)})"


def build_from_wire_sql(value_sql: str, sql_type: str) -> str:
    """Return SQL that converts the wire value `value_sql` back to `sql_type`."""
    family = get_type_family(sql_type)
    if family in DATETIME_FAMILIES and ("ZONE" in sql_type or "TZ" in sql_type):
        value_sql = f"make_timestamptz({value_sql})"
    elif family in DATETIME_FAMILIES:
        value_sql = f"make_timestamp({value_sql})"
    elif family is TypeFamily.TIME:  # TIMESTAMP has no cast to TIME_NS
        value_sql = f"make_timestamp({value_sql})::TIME"
    elif family is TypeFamily.INTERVAL:
        value_sql = f"to_seconds({value_sql})"
    return f"CAST({value_sql} AS {sql_type})"


def build_key_cast_sql(value_sql: str, sql_type: str, key_type: str) -> str:
    """Return SQL that makes a wire value of `sql_type` comparable with the wire values of a key of `key_type`."""
    if get_type_family(key_type) is TypeFamily.UUID and get_type_family(sql_type) is not TypeFamily.UUID:
        return f"TRY_CAST({value_sql}::VARCHAR AS UUID)::VARCHAR"
    value_wire_type = get_wire_type(sql_type)
    key_wire_type = get_wire_type(key_type)
    if value_wire_type == key_wire_type:
        return value_sql
    if value_wire_type == "DOUBLE":
        value_sql = f"CASE WHEN {value_sql} = floor({value_sql}) THEN TRY_CAST({value_sql} AS BIGINT) END"
    return f"TRY_CAST({value_sql} AS {key_wire_type})"
