"""Verifies the planner's proposed schema against the transferred data, and excludes columns that leak the target.

The functions here update `plan.schema` and the links of `plan.query` in place. Each call has its own copy of both.
"""

from typing import Any

from duckrt.common.errors import DuckrtError
from duckrt.common.workspace import Workspace
from duckrt.leakage.detection import drop_label_leaks, drop_leaks, drop_saved_predictions
from duckrt.leakage.label_checks import LabelSource
from duckrt.leakage.late_cells import exclude_cells_of_leaky_dates, resolve_availability
from duckrt.pipeline.execution import ExecutionContext
from duckrt.pipeline.label_availability import resolve_label_availability
from duckrt.planner.plan import CallPlan
from duckrt.schema.availability_options import resolve_declared_availability
from duckrt.schema.inference import (
    check_time_columns,
    list_physical_tables,
    verify_given_schema,
    verify_schema,
    verify_stored_schema,
)
from duckrt.schema.model import Link, Schema, Table
from duckrt.schema.nested_fields import exclude_fields_of_leaky_lists, expand_nested_columns
from duckrt.schema.raw_tables import RawTables, get_raw_table_name
from duckrt.schema.text_columns import detect_target_text_type
from duckrt.schema.types import DATETIME_FAMILIES, TypeFamily, get_type_family
from duckrt.tasks.label_tables import build_label_sql
from duckrt.tasks.planned_rows import move_planned_rows
from duckrt.tasks.query import PredictionQuery, QueryType, TaskType


def resolve_schema(execution: ExecutionContext) -> Schema:
    plan = execution.plan
    workspace = execution.workspace
    schema = plan.schema
    query = plan.query
    raw_tables = _open_raw_tables(plan, workspace)
    _check_foreign_keys_visible(plan, execution.session)
    required_tables = set(_list_required_tables(query)) if query else set()
    if query:
        move_planned_rows(workspace, schema, query)
    drop_saved_predictions(schema, required_tables)
    rejected_links: list[Link] = []
    with workspace.time_stage("schema"):
        if plan.inference.schema_options.infer:
            exclusions = plan.inference.role_exclusions
            rejected_links = verify_schema(
                schema, raw_tables, required_tables, exclusions, lambda: query is None or _has_cutoff(query)
            )
        else:
            verify_given_schema(schema, raw_tables, plan.inference.role_exclusions)
        for table in list_physical_tables(schema):
            plan.transfer.columns[table] += expand_nested_columns(schema, table, raw_tables)
        resolve_declared_availability(schema)
        check_time_columns(schema, raw_tables)
    if query:
        _report_rejected_links(query, schema, rejected_links, workspace)
        _rebind_query_links(query, schema)
        _exclude_unreachable_tables(query, schema)
    with workspace.time_stage("availability"):
        resolve_availability(schema, raw_tables, plan.transfer.columns, required_tables, plan.function.detects_leakage)
    if plan.function.detects_leakage and (query is None or _has_cutoff(query)):
        with workspace.time_stage("leakage"):
            drop_leaks(schema, raw_tables, required_tables)
        exclude_cells_of_leaky_dates(schema)
    if query:
        resolve_label_availability(query, raw_tables)
    if plan.function.detects_leakage and query and query.label:
        with workspace.time_stage("leakage"):
            drop_label_leaks(schema, raw_tables, required_tables, _build_label_source(query))
    for table in schema.tables:
        exclude_fields_of_leaky_lists(table)
    if query:
        _exclude_unreachable_tables(query, schema)
        _raise_schema_errors(query, schema)
        _check_text_target(plan, query, raw_tables)
        _report_exclusions(plan, workspace)
        _report_availability(schema, workspace)
        _renumber_raw_tables(plan, workspace)
    return schema


def check_stored_schema(plan: CallPlan, workspace: Workspace, partial_tables: frozenset[Table]) -> None:
    """Check the data against the schema of a stored model, which is not inferred again."""
    assert plan.query
    raw_tables = _open_raw_tables(plan, workspace)
    move_planned_rows(workspace, plan.schema, plan.query)
    verify_stored_schema(plan.schema, raw_tables, partial_tables)
    _raise_schema_errors(plan.query, plan.schema)


def _open_raw_tables(plan: CallPlan, workspace: Workspace) -> RawTables:
    latest_anchor = max(plan.query.anchors, default=None) if plan.query else None
    return RawTables(workspace, latest_anchor, plan.source_table)


def _list_required_tables(query: PredictionQuery) -> list[Table]:
    """Return the tables that `query` names, starting with the target table."""
    named_tables = [query.target_table, *(known.table for known in query.known_ahead)]
    for expression in query.aggregate_expressions:
        named_tables += [table for aggregate in expression.aggregates for table in aggregate.tables]
    if query.label_link:
        named_tables.append(query.label_link.parent)
    return [table for named_table in named_tables for table in (named_table, named_table.derived_from) if table]


def _has_cutoff(query: PredictionQuery) -> bool:
    """A fill-in with no anchor and no time column has no cutoff, so no column can leak later information."""
    return query.query_type is not QueryType.FILL_IN or bool(query.anchors or query.target_table.time_column)


def _build_label_source(query: PredictionQuery) -> LabelSource:
    is_anchored_fill_in = query.query_type is QueryType.FILL_IN and bool(query.anchors)
    return LabelSource(
        table=query.target_table,
        label_sql=build_label_sql(query, "label"),
        is_label_numeric=query.task_type is TaskType.REGRESSION,
        has_known_at=query.known_at is not None,
        is_cut_at_creation=query.target_table.time_column is not None and not is_anchored_fill_in,
    )


def _check_foreign_keys_visible(plan: CallPlan, session: dict[str, Any]) -> None:
    """Raise an error if the caller's transaction has a foreign key that the planner could not read."""
    schema = plan.schema
    options = plan.inference.schema_options
    for child, parent in session["foreign_keys"] or ():
        is_committed = child in plan.inference.committed_table_names
        is_excluded = not schema.find_table(child) and (options.tables is not None or child in options.exclude)
        has_link = any(link.child.name == child for link in schema.links)
        has_parent = schema.find_table(parent) or any(table.name == parent for table in schema.unread_tables)
        if has_parent and not (is_committed or is_excluded or has_link):
            raise DuckrtError(
                f"Table '{child}' is temporary or not yet committed, so its foreign keys cannot be seen. "
                "COMMIT first, or give them with links := [...]."
            )


def _report_rejected_links(
    query: PredictionQuery, schema: Schema, rejected_links: list[Link], workspace: Workspace
) -> None:
    """Add a notice for each link that matches no parent row, or raise an error if a forecast depends on it."""
    required_tables = _list_required_tables(query)
    for link in rejected_links:
        has_alternative = any(other.parent is link.parent for other in schema.get_links_from(link.child))
        joins_events = query.forecast and link.child in required_tables and link.parent is query.target_table
        if joins_events and not has_alternative:
            raise DuckrtError(
                f"No row of the link {link} finds its parent. Check its columns, "
                f"or remove it with links := ['not {link.name}']."
            )
        if link.child in schema.tables and link.parent in schema.tables:
            workspace.add_notice(f"{link} is named like a link, but no row finds its parent, so it is not used.")


def _find_verified_link(schema: Schema, proposed_link: Link) -> Link | None:
    return next((link for link in schema.links if proposed_link.columns[-1] in link.columns), None)


def _rebind_query_links(query: PredictionQuery, schema: Schema) -> None:
    """Replace the proposed links that `query` was parsed against with the verified ones."""
    verified_links = []
    for proposed_link in query.via:
        link = _find_verified_link(schema, proposed_link)
        if link is None:
            raise DuckrtError(
                f"via has '{proposed_link.name}', which the data shows is not a link. Give it with links := [...]."
            )
        verified_links.append(link)
    query.via = list(dict.fromkeys(verified_links))
    if query.forecast and query.label_link:
        query.label_link = _find_verified_link(schema, query.label_link)


def _exclude_unreachable_tables(query: PredictionQuery, schema: Schema) -> None:
    """Exclude the tables that only a rejected link led to."""
    reachable_tables = schema.find_reachable_tables(query.target_table, _list_required_tables(query))
    for table in [table for table in schema.tables if table not in reachable_tables]:
        schema.exclude_table(table)


def _raise_schema_errors(query: PredictionQuery, schema: Schema) -> None:
    for table in schema.tables:
        if table.error_message:
            raise DuckrtError(table.error_message)
    for aggregate in (aggregate for expression in query.aggregate_expressions for aggregate in expression.aggregates):
        # Only the rows show whether numbers or text are times.
        if (event_time := aggregate.event_time_column) and event_time.family not in DATETIME_FAMILIES:
            raise DuckrtError(
                f"'{event_time.name}' is {event_time.type}, and its values are not times. Like time_until(), "
                "happens() needs a DATE or TIMESTAMP column, like happens(subscriptions.ended_at)."
            )
    column = query.anchor_column
    if column and column.family not in DATETIME_FAMILIES and column is not query.target_table.time_column:
        raise DuckrtError(
            f"The anchor '{query.target_table.format_columns(column)}' is {column.type}. It must be a date or a time."
        )


def _returns_parsed_text(query: PredictionQuery) -> bool:
    """Return whether a forecast's value comes from text columns that all hold numbers or timestamps."""
    aggregates = query.forecast.aggregates if query.forecast else []
    returns_text = any(aggregate.empty_value_sql.endswith("VARCHAR") for aggregate in aggregates)
    text_columns = [column for _, column in query.required_columns if get_type_family(column.type) is TypeFamily.TEXT]
    return returns_text and bool(text_columns) and all(column.parsed_family for column in text_columns)


def _check_text_target(plan: CallPlan, query: PredictionQuery, raw_tables: RawTables) -> None:
    """Raise an error if timestamps or numbers that are stored as text would become classes by default."""
    is_text = query.label_type == "VARCHAR" and query.task_type is TaskType.MULTICLASS
    if not is_text or "kind" in plan.argument_sources.explicit or query.label_link:
        return
    if query.label:
        content_type = detect_target_text_type(query.target_table, raw_tables)
    else:
        content_type = "numbers or times" if _returns_parsed_text(query) else None
    if content_type:
        raise DuckrtError(
            f"'{query.target_text}' holds {content_type} as text. Convert it, with TRY_CAST() or strptime(), "
            "or add kind := 'multiclass' if its values are classes."
        )


def _report_exclusions(plan: CallPlan, workspace: Workspace) -> None:
    """Add a notice for each table or column that inference excluded."""
    schema = plan.schema
    exclusions = [(table.name, table.exclusion) for table in schema.unread_tables if table in plan.transfer.columns]
    for table in schema.tables:
        exclusions += [(table.format_columns(column), column.exclusion) for column in table.columns]
    for name, exclusion in exclusions:
        if exclusion and exclusion.source == "inferred":
            workspace.add_notice(f"'{name}' was left out: {exclusion.note}. To read it, add include := ['{name}'].")


def _report_availability(schema: Schema, workspace: Workspace) -> None:
    """Add a notice for the rows and cells that were inferred to become available after their row's time."""
    for table in schema.tables:
        if table.arrival_column and table.arrival_provenance and table.arrival_provenance.source == "inferred":
            workspace.add_notice(
                f"Rows of '{table.name}' arrive late, so each is read from its {table.arrival_column.name}. "
                f"To read them from their own time, add available_at := ['not {table.name}']."
            )
        for column in schema.get_value_columns(table):
            provenance = column.availability_provenance
            if column.available_at and provenance and provenance.source == "inferred":
                name = table.format_columns(column)
                workspace.add_notice(
                    f"'{name}' is {provenance.note}, and is masked until then. "
                    f"To read it from the row's creation, add available_at := ['not {name}']."
                )


def _renumber_raw_tables(plan: CallPlan, workspace: Workspace) -> None:
    """Drop the excluded tables and reassign the indices, so that an excluded table cannot affect the result."""
    schema = plan.schema
    for table in plan.transfer.columns:
        if table not in schema.tables:
            workspace.drop_table(get_raw_table_name(table))
    # Tables keep their order, so each new name is unused by the time that it is assigned.
    old_names = {table: get_raw_table_name(table) for table in list_physical_tables(schema)}
    schema.assign_indices()
    for table, old_name in old_names.items():
        new_name = get_raw_table_name(table)
        if new_name != old_name:
            workspace.fetch_arrow(f"ALTER TABLE {old_name} RENAME TO {new_name}")
