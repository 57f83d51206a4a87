"""Builds the PredictionQuery for a target expression: a forecast, or a label that each row stores."""

from dataclasses import replace

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.common.sql_parser import ExpressionNode
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.planner.arguments import Arguments
from duckrt.planner.sentinel_masking import mask_sentinels
from duckrt.planner.session_expressions import SessionExpressions
from duckrt.planner.time_until import DEFAULT_STEP_COUNT, check_time_until, rewrite_time_until
from duckrt.schema.link_candidates import is_likely_link
from duckrt.schema.model import Column, Link, Provenance, Schema, Table
from duckrt.schema.references import parse_reference
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES, TypeFamily, get_type_family
from duckrt.tasks import expressions
from duckrt.tasks.query import TARGET_EXCLUSION, PredictionQuery, QueryType, RowExpression, TaskType

_SUPPORTED_FAMILIES = {
    TaskType.BINARY: (
        TypeFamily.BOOLEAN,
        TypeFamily.INTEGER,
        TypeFamily.WIDE_INTEGER,
        TypeFamily.FLOAT,
        TypeFamily.TEXT,
    ),
    TaskType.REGRESSION: (*NUMERIC_FAMILIES, *DATETIME_FAMILIES, TypeFamily.BOOLEAN, TypeFamily.TEXT),
    TaskType.MULTICLASS: (TypeFamily.TEXT, TypeFamily.UUID, *NUMERIC_FAMILIES, *DATETIME_FAMILIES, TypeFamily.BOOLEAN),
    TaskType.RANKING: (TypeFamily.LIST,),
    TaskType.SURVIVAL: (),  # only time_until()
}


def parse_target(text: str, table: Table) -> ExpressionNode:
    """Parse `text` as an unquoted column name of `table`, or else as an expression."""
    column = table.find_column(text) or table.find_column(text.strip())
    return expressions.parse_expression(quote_identifier(column.name) if column else text, "The target")


def build_forecast_query(
    arguments: Arguments,
    schema: Schema,
    table: Table,
    target_text: str,
    target: ExpressionNode,
    among: ExpressionNode | None,
) -> PredictionQuery:
    arguments.reject(("known_at",), "in a forecast, whose labels are known when their windows close")
    forecast = expressions.analyze_expression(target, table, schema, "The target")
    horizon = arguments.get_interval("horizon")
    if horizon is None:
        raise DuckrtError(f"The forecast '{target_text}' needs a window. Add one, like horizon := '30 days'.")
    if not table.key_columns:
        example_key = table.format_columns(table.columns[0])
        raise DuckrtError(f"Table '{table.name}' has no key. Give one, like keys := ['{example_key}'].")
    label_link = _find_aggregated_link(target, schema)
    query = PredictionQuery(
        target_table=table,
        target_text=target_text,
        query_type=QueryType.FORECAST,
        task_type=_choose_task_type(arguments, forecast.type, target_text, is_foreign_key=label_link is not None),
        label_type=forecast.type,
        target_name=target_text,
        forecast=forecast,
        label_link=label_link,
        horizon=horizon,
        active_window=arguments.get_interval("active"),
        steps=arguments.get_integer("steps"),
        via=_parse_via_links(arguments, schema),
        is_via_explicit=arguments.is_explicit("via"),
    )
    if among:
        query.among = expressions.analyze_expression(among, table, schema, "among")
        if query.among.type != "BOOLEAN":
            raise DuckrtError(f"among is {query.among.type}. It must be true or false, like 'count(orders.*) > 0'.")
        row_conditions = [f"({sql_parser.format_expression(node)})" for node in _list_row_conditions(among)]
        query.new_row_filter = " AND ".join(row_conditions) or None
    return query


def _list_row_conditions(tree: ExpressionNode) -> list[ExpressionNode]:
    """Return the operands of the top-level AND of `tree` that read no aggregate."""
    if tree["type"] == "CONJUNCTION_AND":
        return [condition for child in tree["children"] for condition in _list_row_conditions(child)]
    return [] if expressions.has_aggregate(tree) else [tree]


def build_survival_query(
    arguments: Arguments,
    schema: Schema,
    table: Table,
    target_text: str,
    target: ExpressionNode,
    among: ExpressionNode | None,
) -> PredictionQuery:
    """Build the query for `target`, a call of time_until()."""
    check_time_until(arguments, target, table, schema)
    without_kind = Arguments(arguments.explicit | {"kind": None}, arguments.defaults)
    query = build_forecast_query(without_kind, schema, table, target_text, rewrite_time_until(target), among)
    return replace(query, task_type=TaskType.SURVIVAL, label_type="BOOLEAN", steps=query.steps or DEFAULT_STEP_COUNT)


def build_labeled_query(
    arguments: Arguments,
    schema: Schema,
    session: SessionExpressions,
    table: Table,
    target_text: str,
    target: ExpressionNode,
) -> PredictionQuery:
    """Build a fill-in or label-table query, and remove the target's columns and links from the model's inputs."""
    label, columns = _analyze_row_expression(target, table, "The target")
    if not columns:
        raise DuckrtError(f"The target '{target_text}' reads no column of '{table.name}'.")
    _exclude_target_columns(table, columns)
    target_links = _remove_target_links(schema, table, columns)
    is_column = target["class"] == "COLUMN_REF"
    likely_links = list(filter(is_likely_link, target_links)) if is_column else []
    query = PredictionQuery(
        target_table=table,
        target_text=target_text,
        query_type=QueryType.LABEL_TABLE if arguments.is_explicit("horizon") else QueryType.FILL_IN,
        # One column of a composite link identifies no parent row, but its values are still categorical.
        task_type=_choose_task_type(arguments, label.type, target_text, is_foreign_key=bool(likely_links)),
        label_type=label.type,
        target_name=columns[0].name if is_column else target_text,
        label=label,
        label_link=next((link for link in likely_links if len(link.columns) == 1), None),
    )
    if query.query_type is QueryType.LABEL_TABLE:
        query.horizon = arguments.get_interval("horizon")
    if known_at_text := arguments.get_text("known_at"):
        known_at = session.resolve(parse_target(known_at_text, table), "known_at")
        query.known_at, _ = _analyze_row_expression(known_at, table, "known_at")
        if get_type_family(query.known_at.type) not in DATETIME_FAMILIES:
            raise DuckrtError(f"known_at is {query.known_at.type}. It must be a date or a time.")
    return query


def _choose_task_type(arguments: Arguments, label_type: str, target_text: str, is_foreign_key: bool) -> TaskType:
    """Return the task type that `kind` requests, or else the default for `label_type`."""
    family = get_type_family(label_type)
    supported = [task_type for task_type in TaskType if family in _SUPPORTED_FAMILIES[task_type]]
    if not supported:
        raise DuckrtError(
            f"'{target_text}' is {label_type}, which cannot be predicted. Cast it to a number, text or BOOLEAN."
        )
    requested = arguments.get_choice("kind")
    if requested in supported:
        return TaskType(requested)
    if arguments.is_explicit("kind"):
        raise DuckrtError(
            f"kind := '{requested}' does not suit '{target_text}', which is {label_type}. Use {' or '.join(supported)}."
        )
    if family in (TypeFamily.BOOLEAN, TypeFamily.LIST):
        return supported[0]
    if is_foreign_key or family in (TypeFamily.TEXT, TypeFamily.UUID):
        return TaskType.MULTICLASS
    return TaskType.REGRESSION


def _find_aggregated_link(target: ExpressionNode, schema: Schema) -> Link | None:
    """Find the link whose values an aggregate such as list(orders.product_id) returns."""
    if target.get("function_name") not in {*expressions.ORDER_DEPENDENT_AGGREGATES, "list", "array_agg"}:
        return None
    match target["arguments"][0]["expression"].get("column_names"):
        case [table_name, column_name]:
            column = schema.get_table(table_name).get_column(column_name)
            return next((link for link in schema.links if link.columns == (column,) and is_likely_link(link)), None)
    return None


def _parse_via_links(arguments: Arguments, schema: Schema) -> list[Link]:
    links = []
    for text in arguments.get_text_list("via") or ():
        reference = parse_reference(text.split("->")[0], "via")
        column_names = [name.lower() for name in reference.columns]
        matches = [
            link
            for link in schema.links
            if link.child.name.lower() == reference.table[-1].lower()
            and [column.name.lower() for column in link.columns] == column_names
        ]
        if not matches and arguments.is_explicit("via"):
            suggestion = format_suggestion(text, (link.name for link in schema.links))
            raise DuckrtError(f"via has '{text}', which is not a link. {suggestion}")
        links += matches
    return links


def _analyze_row_expression(tree: ExpressionNode, table: Table, description: str) -> tuple[RowExpression, list[Column]]:
    """Return the typed expression over one row of `table`, and its columns. Errors name it by `description`."""
    columns = []
    for node in expressions.iter_nodes(tree):
        if node["class"] in ("SUBQUERY", "STAR", "WINDOW"):
            raise DuckrtError(f"{description} must be an expression over one row of '{table.name}'.")
        if names := node.get("column_names"):
            columns.append(_resolve_row_column(names, table, description))
    sql = sql_parser.format_expression(tree)
    typed_nulls = [f"NULL::{column.type} AS {quote_identifier(column.name)}" for column in dict.fromkeys(columns)]
    source_sql = f"SELECT {join_with_commas(typed_nulls) or '1'}"
    sql_type = sql_parser.infer_expression_type(sql, source_sql, description, table.name)
    masked_sql = mask_sentinels(tree, table, lambda names: _resolve_row_column(names, table, description))
    return RowExpression(sql, sql_type, tuple(columns), masked_sql), columns


def _resolve_row_column(names: list[str], table: Table, description: str) -> Column:
    """Resolve a dotted name: `column`, `table.column` or `struct_column.field`."""
    if len(names) > 1 and names[0].lower() == table.name.lower():
        return table.get_column(names[1])
    if len(names) > 1 and not table.find_column(names[0]):
        dotted_name = ".".join(names)
        raise DuckrtError(
            f"{description} reads {dotted_name}, which is not a column of '{table.name}'. "
            f"To forecast it, wrap it in an aggregate, like max({dotted_name})."
        )
    return table.get_column(names[0])


def _is_inferred(provenance: Provenance | None) -> bool:
    return provenance is not None and provenance.source == "inferred"


def _exclude_target_columns(table: Table, columns: list[Column]) -> None:
    """A target column loses an inferred key or time role. A declared role is an error, as it would leak the label."""
    for column in columns:
        is_time_target = column is table.time_column and len(columns) == 1
        if column in table.key_columns:
            if not _is_inferred(table.key_provenance):
                raise _build_role_error(table, column, "key")
            table.key_columns = ()
            table.key_provenance = None
        if is_time_target:
            if not _is_inferred(table.time_provenance):
                raise _build_role_error(table, column, "time")
            table.time_column = None
            table.time_provenance = None
        column.exclusion = column.exclusion or TARGET_EXCLUSION


def _build_role_error(table: Table, column: Column, role: str) -> DuckrtError:
    return DuckrtError(f"'{table.format_columns(column)}' is the table's {role}, so it cannot be predicted.")


def _remove_target_links(schema: Schema, table: Table, columns: list[Column]) -> list[Link]:
    """Remove the links from `columns` and the inferred links to them. Return the former."""
    target_columns = set(columns)
    outgoing = [link for link in schema.links if link.child is table and target_columns & set(link.columns)]
    incoming = [
        link for link in schema.links if _is_inferred(link.provenance) and target_columns & set(link.parent_columns)
    ]
    schema.links = [link for link in schema.links if link not in outgoing + incoming]
    return outgoing
