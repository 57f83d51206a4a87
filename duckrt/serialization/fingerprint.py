"""Decides whether a call asks the query that a model was fitted for.

The keys and canonical values of a fingerprint are stored in model tables, so they must not change.
"""

import re

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_settings import DEFAULT_SETTINGS, build_set_sql
from duckrt.schema.types import TypeFamily, get_type_family
from duckrt.tasks.expressions import AggregateExpression, iter_nodes, parse_expression
from duckrt.tasks.query import PredictionQuery, QueryType
from duckrt.tasks.setting_dependencies import list_compared_columns

QueryFingerprint = dict[str, tuple[str, str]]  # property -> (canonical value, value as shown in errors)

_ABSENT = ("", "not given")
_TARGET = "the target"
_FORM = "the form"
# Format 1 has none of the following properties, nor settings.
_REVISION = "the revision"
_EVENT_COLUMNS = "the event column"
_STRUCT_FIELD = "the struct field"
_COLLATIONS = "the collation"


def _canonicalize_expression(expression: AggregateExpression) -> str:
    """Replaces column aliases with names, since an alias holds indices that change when a database gains a table."""
    aliases = dict(expression.column_aliases)
    parts = [expression.sql]
    for aggregate in expression.aggregates:
        aliases |= aggregate.column_aliases
        parts.append(f"{aggregate.fingerprint_sql} of {sorted(table.name.lower() for table in aggregate.tables)}")
    names = {alias: table.format_columns(column).lower() for alias, (table, column) in aliases.items()}
    return re.sub(r"\w+", lambda match: names.get(match[0], match[0]), "; ".join(parts))


def _canonicalize_target(query: PredictionQuery) -> str:
    if query.forecast:
        return _canonicalize_expression(query.forecast)
    if query.target_table.find_column(query.target_name):
        return query.target_name.lower()
    return query.label.sql if query.label else ""


def _format_event_columns(query: PredictionQuery) -> str:
    """The canonical SQL of happens() does not name its column."""
    names = [
        table.format_columns(column).lower()
        for expression in query.aggregate_expressions
        for aggregate in expression.aggregates
        for table, column in aggregate.column_aliases.values()
        if column is aggregate.event_time_column
    ]
    return ", ".join(names)


def _format_struct_field(query: PredictionQuery) -> str:
    column = query.target_table.find_column(query.target_name)
    return query.label.sql.lower() if query.label and column and column.family is TypeFamily.OTHER else ""


def _format_collations(query: PredictionQuery) -> str:
    names = {
        f"{table.format_columns(column).lower()} COLLATE {column.collation}"
        for table, column in list_compared_columns(query)
    }
    return ", ".join(sorted(names))


def compute_fingerprint(query: PredictionQuery) -> QueryFingerprint:
    table = query.target_table
    row_visibility = None
    if query.query_type is QueryType.FILL_IN and table.time_column:
        row_visibility = "at an anchor" if query.anchors else "as they were created"
    known_ahead_names = [
        known.table.format_columns(*known.columns) if known.columns else known.table.name for known in query.known_ahead
    ]
    properties = {
        _REVISION: 2,
        "the table": table.name.lower(),
        _FORM: query.query_type.value,
        "the kind": query.task_type.value,
        "the target's type": get_type_family(query.label_type).value,
        "the horizon": query.horizon and query.horizon.text,
        "the anchor column": query.anchor_column and query.anchor_column.name.lower(),
        "the view of the rows": row_visibility,
        "active": query.active_window and query.active_window.text,
        "via": ", ".join(sorted(link.name.lower() for link in query.via)),
        "steps": query.steps,
        "known_at": query.known_at and query.known_at.sql,
        "known_ahead": ", ".join(known_ahead_names).lower(),
        _EVENT_COLUMNS: _format_event_columns(query),
        _STRUCT_FIELD: _format_struct_field(query),
        _COLLATIONS: _format_collations(query),
        **query.settings,
    }
    fingerprint = {_TARGET: (_canonicalize_target(query), f"'{query.target_text}'")}
    fingerprint |= {name: (str(value), f"'{value}'") for name, value in properties.items() if value}
    if query.among:
        fingerprint["among"] = (_canonicalize_expression(query.among), "another expression")
    return fingerprint


def _list_column_names(formatted_target: str) -> list[str]:
    tree = parse_expression(formatted_target[1:-1], "The target")
    return [node["column_names"][-1].lower() for node in iter_nodes(tree) if node["class"] == "COLUMN_REF"]


def _upgrade_format_1(stored: QueryFingerprint, requested: QueryFingerprint) -> QueryFingerprint:
    """Add the properties that format 1 lacks. Those that cannot be recovered are assumed to be as requested."""
    names = [_REVISION]
    if stored[_FORM][0] != QueryType.FORECAST:
        # The caller's session computed these labels. A forecast had the default settings and no collations.
        names += [_COLLATIONS, *DEFAULT_SETTINGS]
    is_ambiguous = stored[_TARGET][0] == requested[_TARGET][0] and {_EVENT_COLUMNS, _STRUCT_FIELD} & requested.keys()
    if is_ambiguous and _list_column_names(stored[_TARGET][1]) != _list_column_names(requested[_TARGET][1]):
        return stored | {_TARGET: ("", stored[_TARGET][1])}
    return stored | {name: requested[name] for name in (*names, _EVENT_COLUMNS, _STRUCT_FIELD) if name in requested}


def check_fingerprint(stored: QueryFingerprint, requested: QueryFingerprint, model_name: str) -> None:
    if _REVISION not in stored:
        stored = _upgrade_format_1(stored, requested)
    differences = [
        name for name in stored | requested if stored.get(name, _ABSENT)[0] != requested.get(name, _ABSENT)[0]
    ]
    if not differences:
        return
    # integer_division and macros also change the canonical target, although its text is the same.
    has_same_text = stored[_TARGET][1] == requested[_TARGET][1]
    if has_same_text and (setting := next((name for name in differences if name in DEFAULT_SETTINGS), None)):
        value = stored[setting][0] if setting in stored else DEFAULT_SETTINGS[setting]
        raise DuckrtError(
            f"'{model_name}' was fitted with another {setting}, which changes the value of its expressions. "
            f"Run {build_set_sql(setting, value)}, or fit again."
        )
    name = differences[0]
    if has_same_text and name == _TARGET:
        raise DuckrtError(
            f"'{model_name}' was fitted when {stored[_TARGET][1]} had another meaning: a macro, a type or a column's "
            "type in it has changed. Restore the definition, or fit again."
        )
    raise DuckrtError(
        f"'{model_name}' was fitted for another question: {name} was {stored.get(name, _ABSENT)[1]}. "
        "Pass the same arguments as to rt_fit, or fit again."
    )
