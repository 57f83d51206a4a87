"""Settles when a target's cells are written. For a fill-in or a label table, that gives the default `known_at`."""

from duckrt.common.sql_text import join_with_commas
from duckrt.common.workspace import Workspace
from duckrt.schema.availability import get_availability_column, is_planned_date
from duckrt.schema.fill_delay import infer_fill_delay
from duckrt.schema.model import Column, Provenance
from duckrt.schema.placeholders import VALUE_FAMILIES
from duckrt.schema.raw_tables import RawTables, build_visible_at_sql, get_raw_table_name
from duckrt.tasks.query import TARGET_EXCLUSION, PredictionQuery, QueryType, RowExpression

OLD_ROW_QUANTILE = 0.25
MAX_OLD_OPEN_FRACTION = 0.02  # if more of the oldest rows are open, then staying open is an outcome


def _list_label_dates(query: PredictionQuery) -> list[Column]:
    columns = query.label.columns if query.label else ()
    return list(dict.fromkeys(column.available_at for column in columns if column.available_at))


def _build_known_at_sql(dates: list[Column]) -> str:
    """Return the latest of `dates` in the row `r`, or NULL if any is NULL."""
    time_sqls = [build_visible_at_sql(date, "r") for date in dates]
    is_closed_sql = " AND ".join(f"{sql} IS NOT NULL" for sql in time_sqls)
    return f"CASE WHEN {is_closed_sql} THEN greatest({join_with_commas(time_sqls)}) END"


def _is_unknown_while_open(query: PredictionQuery, raw_tables: RawTables, dates: list[Column]) -> bool:
    """Test whether the label of an open row is a placeholder. That of `cancelled_at IS NOT NULL` is a real false."""
    assert query.label
    table = query.target_table
    time_sql = build_visible_at_sql(table.time_column, "r") if table.time_column else "0"
    open_label_count, null_count, is_varied, old_open_fraction = raw_tables.workspace.fetch_row(f"""
        WITH labels AS (
            SELECT label, {time_sql} AS time, {_build_known_at_sql(dates)} IS NULL AS is_open
            FROM {raw_tables.build_all_rows_sql(table)} r
        )
        SELECT count(label) FILTER (is_open), count(*) - count(label),
            min(label) FILTER (NOT is_open) <> max(label) FILTER (NOT is_open),
            avg(is_open::INTEGER) FILTER (time <= (SELECT quantile_disc(time, {OLD_ROW_QUANTILE}) FROM labels))
        FROM labels""")
    if not open_label_count:
        return True
    provenances = [column.availability_provenance for column in query.label.columns if column.available_at]
    is_declared = any(provenance and provenance.source != "inferred" for provenance in provenances)
    all_rows_close = not null_count and (old_open_fraction or 0) <= MAX_OLD_OPEN_FRACTION
    return bool(is_varied and (is_declared or all_rows_close))


def _infer_forecast_delays(query: PredictionQuery, raw_tables: RawTables) -> None:
    """Check the aggregated columns that no date explains, since their latest windows could be incomplete."""
    aggregates = query.forecast.aggregates if query.forecast else []
    for table, column in dict.fromkeys(pair for aggregate in aggregates for pair in aggregate.column_aliases.values()):
        is_settled = column.available_at or column.availability_provenance or column.force_included
        if table.time_column and column.family in VALUE_FAMILIES and column is not table.time_column and not is_settled:
            infer_fill_delay(raw_tables, table, column)


def resolve_label_availability(query: PredictionQuery, raw_tables: RawTables) -> None:
    """Keep `available_at` on the target's columns only if it dates the label, which a stored model then records."""
    if query.label is None:
        _infer_forecast_delays(query, raw_tables)
        return
    table = query.target_table
    dates = _list_label_dates(query)
    if dates:  # in `delivered_at > promised_at`, the promise is a valid feature
        for column in filter(is_planned_date, query.label.columns):
            if column.exclusion == TARGET_EXCLUSION:
                column.exclusion = None
    if query.known_at:
        dates += query.known_at.columns
    elif not dates or not _is_unknown_while_open(query, raw_tables, dates):
        for column in query.label.columns:
            column.available_at = None
        return
    if query.query_type is QueryType.FILL_IN and (query.anchors or table.time_column is None):
        # These rows share one cutoff, at which a training row would read the cells that were written with its label.
        for column in table.columns:
            is_exempt = column.exclusion or column.force_included or column is table.time_column
            if get_availability_column(column) in dates and not is_exempt:
                column.exclusion = Provenance("inferred", "the column is written when the label is")


def apply_label_availability(query: PredictionQuery, workspace: Workspace) -> None:
    """Set `query.known_at` and the raw table's `known_at` from the target's columns, unless the call gives it."""
    dates = _list_label_dates(query)
    if query.known_at or not dates:
        return
    table = query.target_table
    known_at_sql = _build_known_at_sql(dates)
    if query.horizon and table.time_column:
        window_end_sql = query.horizon.build_shift_sql(build_visible_at_sql(table.time_column, "r"))
        known_at_sql = f"CASE WHEN {known_at_sql} < {window_end_sql} THEN {window_end_sql} ELSE {known_at_sql} END"
    workspace.fetch_arrow(f"UPDATE {get_raw_table_name(table)} r SET known_at = {known_at_sql}")
    query.known_at = RowExpression(join_with_commas(date.name for date in dates), "TIMESTAMP", tuple(dates))
