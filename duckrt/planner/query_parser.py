"""Parses a call's arguments into a PredictionQuery and the schema that is reachable from its table."""

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.common.sql_parser import ExpressionNode
from duckrt.common.sql_text import quote_identifier
from duckrt.common.timestamps import parse_timestamp
from duckrt.planner.arguments import Arguments, parse_schema_options
from duckrt.planner.known_ahead import apply_known_ahead, list_declared_known_ahead, parse_known_ahead
from duckrt.planner.literal_lists import AbbreviatedExpression
from duckrt.planner.session_expressions import SessionExpressions
from duckrt.planner.table_arguments import resolve_new_rows_table
from duckrt.planner.targets import build_forecast_query, build_labeled_query, build_survival_query, parse_target
from duckrt.planner.time_until import is_time_until, rewrite_time_until
from duckrt.schema.builder import SchemaBuilder
from duckrt.schema.catalog import Catalog
from duckrt.schema.keys import choose_target_key
from duckrt.schema.model import GIVEN, Schema, Table
from duckrt.schema.references import ColumnReference, parse_entity, parse_qualified_name
from duckrt.schema.types import TIME_COLUMN_FAMILIES
from duckrt.schema.versions import add_derived_entity
from duckrt.tasks import expressions
from duckrt.tasks.query import PredictionQuery, QueryType
from duckrt.tasks.setting_dependencies import find_setting_dependencies

MAX_ANCHORS = 1000
MAX_AGGREGATES = 100

_FORECAST_ARGUMENTS = ("active", "among", "via", "steps", "known_ahead")
# The arguments whose values refer to the columns of the target table.
_TABLE_SPECIFIC_ARGUMENTS = ("anchor", "rows", "known_at", "new_rows")


def parse_query(arguments: Arguments, catalog: Catalog) -> tuple[PredictionQuery, Schema, SchemaBuilder]:
    table_text = arguments.get_text("table")
    target_text = arguments.get_text("column")
    if table_text is None or target_text is None:
        raise DuckrtError("Name a table and a column, like rt_predict('customers', 'segment').")
    entity, catalog_table = _resolve_entity(table_text, catalog)
    session = SessionExpressions(catalog, catalog_table)
    parsed_target = session.resolve(parse_target(target_text, catalog_table), "The target")
    target = rewrite_time_until(parsed_target)
    is_forecast = expressions.has_aggregate(target)
    if not is_forecast:
        arguments.reject(_FORECAST_ARGUMENTS, "outside a forecast, such as 'count(orders.*) = 0'")
    among_text = arguments.get_text("among")
    among = session.resolve(expressions.parse_expression(among_text, "among"), "among") if among_text else None
    trees = [target, among] if among else [target]
    _check_aggregate_count(trees)

    event_table_names = _find_other_table_names(trees, catalog_table) if is_forecast else []
    known_ahead = parse_known_ahead(arguments, catalog, entity.table)
    required_names = [entity.table, *((name,) for name in event_table_names), *(each.table for each in known_ahead)]
    builder = SchemaBuilder(catalog, parse_schema_options(arguments), required_names)
    table = builder.schema.get_table(entity.table[-1])
    _discard_inapplicable_defaults(arguments, builder, table)
    event_tables = [builder.schema.get_table(name) for name in event_table_names]
    new_rows_table = _find_new_rows_in_schema(arguments, builder, required_tables=[table, *event_tables])
    if new_rows_table and not arguments.get_text("fitted"):
        builder.schema.exclude_table(new_rows_table)

    if entity.columns:
        if not is_forecast:
            raise DuckrtError(
                f"'{table_text}' has no columns to fill in. Use a forecast, like 'count({table.name}.*)'."
            )
        arguments.reject(("new_rows",), "for an entity with no table")
        table = add_derived_entity(builder.schema, table, tuple(map(table.get_column, entity.columns)), GIVEN)
    elif is_forecast and table.entity_key_columns:
        arguments.reject(("new_rows",), "on a table of versions")
        _check_versioned_columns_aggregated(table, trees)
        table = add_derived_entity(builder.schema, table, table.entity_key_columns, GIVEN)
    elif not table.key_columns and builder.options.infer:
        choose_target_key(builder.schema, table, is_forecast, builder.exclusions)
    if is_forecast and arguments.get_value("known_ahead") is None:
        known_ahead = list_declared_known_ahead(builder.schema, table)
    root_tables = [table, *event_tables, *(builder.schema.get_table(each.table[-1]) for each in known_ahead)]
    if table.derived_from:
        root_tables.append(table.derived_from)
    schema = builder.build_reachable_schema(root_tables)

    if is_time_until(parsed_target):
        query = build_survival_query(arguments, schema, table, target_text, parsed_target, among)
    elif is_forecast:
        query = build_forecast_query(arguments, schema, table, target_text, target, among)
    else:
        query = build_labeled_query(arguments, schema, session, table, target_text, target)
    query.settings = find_setting_dependencies(query, catalog.settings)
    _apply_anchor(arguments, query)
    apply_known_ahead(arguments, known_ahead, schema, query)
    if rows_text := arguments.get_text("rows"):
        query.row_filter = _parse_row_filter(rows_text, table.derived_from or table)
    if new_rows_text := arguments.get_text("new_rows"):
        query.new_rows = resolve_new_rows_table(new_rows_text, catalog, query)
    if new_rows_table:
        # A stored model may include this table in its schema, and then needs its columns but not its rows.
        new_rows_table.sql_name = f"(FROM {new_rows_table.sql_name} LIMIT 0)"
    return query, schema, builder


def _resolve_entity(table_text: str, catalog: Catalog) -> tuple[ColumnReference, Table]:
    entity = parse_entity(table_text)
    if len(entity.table) > 1 and catalog.locate_table((table_text,)):
        # The dots are part of the table's name.
        entity = parse_entity(quote_identifier(table_text))
    sql_name = catalog.resolve_name(entity.table)
    if sql_name is None:
        raise catalog.build_missing_table_error(entity.table, None)
    return entity, catalog.build_table(sql_name, entity.table[-1])


def _check_aggregate_count(trees: list[ExpressionNode]) -> None:
    if sum(map(expressions.is_aggregate, expressions.iter_nodes(trees))) > MAX_AGGREGATES:
        raise DuckrtError(
            f"The target and `among` have over {MAX_AGGREGATES} aggregates. Compute some of them in a view."
        )


def _find_other_table_names(trees: list[ExpressionNode], table: Table) -> list[str]:
    names = [name for tree in trees for name in expressions.find_table_names(tree)]
    return [name for name in names if name.lower() != table.name.lower()]


def _has_subquery(tree: ExpressionNode) -> bool:
    return any(node["class"] == "SUBQUERY" for node in expressions.iter_nodes(tree))


def _parse_row_filter(text: str, source_table: Table) -> str:
    """Validate the `rows` predicate, and return it as normalized SQL."""
    expression = AbbreviatedExpression.parse(text, "rows")
    tree = expression.tree
    if expressions.has_aggregate(tree) and not _has_subquery(tree):
        raise DuckrtError(
            f"rows reads one row of '{source_table.name}', so it cannot hold an aggregate. "
            "Use a subquery, or in a forecast, among := '...'."
        )
    sql = sql_parser.format_expression(tree)
    column_names = [column.name for column in source_table.columns]
    if unresolved := sql_parser.find_unresolved_name(sql, source_table.name, [*column_names, "rowid"]):
        raise DuckrtError(
            f"rows reads '{unresolved}', which is not a column of '{source_table.name}'. "
            f"{format_suggestion(unresolved, column_names)} "
            "Text goes in doubled quotes, as in 'plan = ''basic''', and another table in a subquery."
        )
    return expression.expand_lists(sql, source_table)


def _find_referenced_columns(arguments: Arguments, name: str, builder: SchemaBuilder) -> list[str]:
    """Return the names of the columns that the value of the argument `name` refers to."""
    value = arguments.get_value(name)
    if not isinstance(value, str) or (name == "anchor" and parse_timestamp(value) is not None):
        return []
    if name == "new_rows":
        sql_name = builder.catalog.resolve_name(parse_qualified_name(value), builder.home)
        if not sql_name:
            return []
        return [column.name for column in builder.catalog.build_table(sql_name, value).columns]
    try:
        tree = expressions.parse_expression(value, name)
    except DuckrtError:
        return [value]  # a column name need not be quoted
    if _has_subquery(tree):
        return []
    return [node["column_names"][-1] for node in expressions.iter_nodes(tree) if node["class"] == "COLUMN_REF"]


def _discard_inapplicable_defaults(arguments: Arguments, builder: SchemaBuilder, table: Table) -> None:
    """Discard each default whose columns belong to another table. One that matches no table remains an error."""
    for name in _TABLE_SPECIFIC_ARGUMENTS:
        if arguments.is_explicit(name):
            continue
        column_names = _find_referenced_columns(arguments, name, builder)
        if all(map(table.find_column, column_names)):
            continue
        # The table that `new_rows` names always matches its own columns.
        named_table = builder.schema.find_table(arguments.get_value(name))
        other_tables = [other for other in builder.schema.tables if other is not named_table]
        if any(all(map(other.find_column, column_names)) for other in other_tables):
            arguments.defaults.pop(name)


def _find_new_rows_in_schema(
    arguments: Arguments, builder: SchemaBuilder, required_tables: list[Table]
) -> Table | None:
    """Find the `new_rows` table among the schema's tables, where it would be read as one more data table."""
    text = arguments.get_text("new_rows")
    if not text:
        return None
    name = parse_qualified_name(text)
    table = builder.schema.find_table(name[-1])
    if table is None or table.sql_name != builder.catalog.resolve_name(name, builder.home):
        return None
    return None if table in required_tables else table


def _check_versioned_columns_aggregated(table: Table, trees: list[ExpressionNode]) -> None:
    """Raise an error if a column of the versioned `table` appears outside an aggregate."""
    for tree in trees:
        aggregates = filter(expressions.is_aggregate, expressions.iter_nodes(tree))
        aggregated_ids = {id(node) for aggregate in aggregates for node in expressions.iter_nodes(aggregate)}
        for node in expressions.iter_nodes(tree):
            names = node.get("column_names", ())
            if not names or id(node) in aggregated_ids:
                continue
            column = table.find_column(names[-1])
            qualifiers = [name.lower() for name in names[:-1]]
            if column and qualifiers in ([], [table.name.lower()]):
                qualified_name = table.format_columns(column)
                raise DuckrtError(
                    f"'{qualified_name}' has a value for each version, so it must be in an aggregate. "
                    f"In among, last({qualified_name}) is the version that is valid at the anchor."
                )


def _apply_anchor(arguments: Arguments, query: PredictionQuery) -> None:
    """Set `query.anchor_column` or `query.anchors` from the `anchor` argument."""
    anchor = arguments.get_value("anchor")
    if anchor is None:
        return
    table = query.target_table
    column = table.find_column(parse_qualified_name(anchor)[-1]) if isinstance(anchor, str) else None
    if column is None:
        query.anchors = _parse_anchor_timestamps(anchor if isinstance(anchor, list) else [anchor], table)
    elif query.query_type is not QueryType.FORECAST:
        arguments.reject(("anchor",), "as a column outside a forecast, where each row's cutoff is its own time")
    elif column.family not in TIME_COLUMN_FAMILIES:
        raise DuckrtError(f"The anchor '{table.format_columns(column)}' is {column.type}. It must be a date or a time.")
    else:
        query.anchor_column = column


def _parse_anchor_timestamps(values: list[object], table: Table) -> list[int]:
    """Return the distinct timestamps in ascending order."""
    if not 0 < len(values) <= MAX_ANCHORS:
        raise DuckrtError(f"The list of anchors must hold from 1 to {MAX_ANCHORS:,} times.")
    timestamps = set()
    for value in values:
        timestamp = parse_timestamp(value)
        if timestamp is None:
            raise DuckrtError(
                f"The anchor {value!r} is neither a time nor a column of '{table.name}'. "
                "Write it like '2024-06-01' or '2024-06-01 09:00'."
            )
        timestamps.add(timestamp)
    return sorted(timestamps)
