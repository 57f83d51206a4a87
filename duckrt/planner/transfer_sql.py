"""The parts of the statement that send the caller's rows to the workspace."""

from collections.abc import Iterable

from duckrt.common.protocol import REQUEST, SOURCE_ROW
from duckrt.common.sql_text import build_union_all, join_with_commas, quote_identifier
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.planner.plan import CallPlan
from duckrt.pushdown.requests import RowRequest
from duckrt.schema.model import Column, Table
from duckrt.schema.nested_values import build_to_json_sql
from duckrt.schema.raw_tables import get_visibility_delay
from duckrt.schema.types import build_key_cast_sql, build_to_wire_sql, get_wire_type
from duckrt.tasks.daily_counts import build_day_sql, build_total_sql
from duckrt.tasks.query import PredictionQuery, RowExpression


def _get_query_row_columns(query: PredictionQuery) -> dict[str, str]:
    """Return the names and wire types of the columns that only the source table sends."""
    columns = dict.fromkeys((SOURCE_ROW, "picked", "is_new", "known_at"), "BIGINT")
    columns["label"] = get_wire_type(query.label_type) if query.label else "BIGINT"
    return columns


def get_raw_columns(plan: CallPlan, table: Table) -> dict[str, str]:
    """Return the names and wire types of the columns that `table` sends, in order."""
    columns = {column.field: get_wire_type(column.type) for column in plan.transfer.columns[table]}
    if plan.query and table is plan.source_table:
        columns |= _get_query_row_columns(plan.query)
    return columns or {"placeholder": "BIGINT"}


def get_key_columns(query: PredictionQuery) -> list[Column]:
    """Return the columns that identify a result row: the key, or else every column but the target."""
    table = query.target_table
    if table.key_columns:
        return list(table.key_columns)
    columns = [column for column in table.columns if not column.nested_field]
    return [column for column in columns if not (query.label and column.name == query.target_name)]


def build_fetch_sqls(wire_types: Iterable[str]) -> list[str]:
    """Read one value of each of the runtime's columns at `row_index`, as value_0, value_1, ..."""
    return [
        f"_rt_{wire_type.lower()}(call, {index}::BIGINT, row_index) AS value_{index}"
        for index, wire_type in enumerate(wire_types)
    ]


def _build_any_not_null_sql(values: Iterable[str]) -> str:
    return " OR ".join(f"{value} IS NOT NULL" for value in values) or "false"


def _build_row_expression_sql(expression: RowExpression | None) -> str:
    return (
        build_to_wire_sql(f"({expression.masked_sql or expression.sql})", expression.type)
        if expression
        else "NULL::BIGINT"
    )


def _build_new_rows_sql(query: PredictionQuery, new_rows: Table, columns: list[Column]) -> str:
    values = []
    for column in columns:
        value = quote_identifier(column.name) if new_rows.find_column(column.name) else "NULL"
        values.append(f"CAST({value} AS {column.type}) AS {quote_identifier(column.name)}")
    return (
        "SELECT *, 1 AS picked, 1 AS is_new, NULL AS known_at, NULL AS label "
        f"FROM (SELECT {join_with_commas(values)} FROM {new_rows.sql_name}) "
        f"AS {quote_identifier(query.target_table.name)} WHERE {query.new_row_filter or 'true'}"
    )


def build_source_rows_sql(plan: CallPlan, query: PredictionQuery, table: Table) -> str:
    """Number the rows of the source table, so that results join back to them and keys keep their types."""
    selected_indices = {column.index for column in (*plan.transfer.columns[table], *get_key_columns(query))}
    columns = [column for column in table.columns if column.index in selected_indices]
    is_selected = f"CASE WHEN {query.row_filter} THEN 1 ELSE 0 END" if query.row_filter else "0"
    values = [
        *(f"{quote_identifier(table.name, column.name)} AS {column.field}" for column in columns),
        f"{is_selected} AS picked",
        "0 AS is_new",
        f"{_build_row_expression_sql(query.known_at)} AS known_at",
        f"{_build_row_expression_sql(query.label)} AS label",
    ]
    selects = [f"SELECT {join_with_commas(values)}\n        FROM {table.sql_name} AS {quote_identifier(table.name)}"]
    if query.new_rows:
        selects.append(_build_new_rows_sql(query, query.new_rows, columns))
    is_not_blank = _build_any_not_null_sql([*(column.field for column in columns), "label"])
    return f"""SELECT row_number() OVER () AS {SOURCE_ROW}, * FROM (
        {build_union_all(selects)}
    ) WHERE {is_not_blank}"""


class TableTransfer:
    """Builds the SELECTs that pass the rows of one table, aliased `t`, to `_rt_send`."""

    def __init__(self, plan: CallPlan, table: Table) -> None:
        self._plan = plan
        self._table = table
        self._is_source_table = table is plan.source_table
        references = {
            column: f"t.{column.field if self._is_source_table else quote_identifier(column.name)}"
            for column in plan.transfer.columns[table]
        }
        self._wire_sqls = {
            column: (build_to_json_sql if column.is_sent_as_json else build_to_wire_sql)(sql, column.type)
            for column, sql in references.items()
        }
        self._values = list(self._wire_sqls.values())
        if plan.query and self._is_source_table:
            self._values += [f"t.{name}::{wire_type}" for name, wire_type in _get_query_row_columns(plan.query).items()]
            self._from_sql = "_rt_rows t"
            self._is_not_blank_sql = "true"  # _rt_rows is already filtered
        else:
            self._from_sql = f"{table.sql_name} t"
            self._is_not_blank_sql = _build_any_not_null_sql(references.values())

    def build_all_rows_sql(self) -> str:
        return self._build_send_sql(self._values, f"{self._from_sql} WHERE {self._is_not_blank_sql}")

    def build_request_sql(self, request: RowRequest) -> str:
        """Send the rows that `request` selects, if it is the pending request, and otherwise none."""
        parameters = self._build_parameters_sql(request)
        if request.kind == "span":
            return self._build_daily_counts_sql(request, parameters)
        if request.kind == "periods":
            timestamp = self._wire_sqls[request.columns[0]]
            clause = f"SEMI JOIN {parameters} requested ON {timestamp} BETWEEN requested.value_0 AND requested.value_1"
        elif request.kind == "keys":
            clause = f"SEMI JOIN {parameters} requested ON {self._build_key_match_sql(request)}"
        else:
            condition = "t.picked = 1" if request.kind == "picked" else self._is_not_blank_sql
            clause = f"WHERE ({condition}) AND EXISTS {parameters}"
        return self._build_send_sql(self._values, f"{self._from_sql} {clause}")

    def _build_send_sql(self, values: list[str], from_sql: str) -> str:
        arguments = ["(SELECT call FROM _rt_call)", f"{self._table.index}::BIGINT", *(values or ["NULL::BIGINT"])]
        return f"    SELECT count(_rt_send({join_with_commas(arguments)})) AS sent FROM {from_sql}"

    def _build_parameters_sql(self, request: RowRequest) -> str:
        """Decode the status into the keys or periods of `request`: the inverse of `encode_request_status`.

        The subquery is empty unless `request` is pending, and DuckDB then skips the join to it.
        """
        requests = self._plan.transfer.row_requests
        code = f"({REQUEST} - status)"
        is_pending = f"status <= {REQUEST} AND {code} % {len(requests)} = {requests.index(request)}"
        indices = (
            f"SELECT call, unnest(range({code} // {len(requests)})) AS row_index FROM _rt_requests WHERE {is_pending}"
        )
        return f"(SELECT {join_with_commas(build_fetch_sqls(request.wire_types)) or 'row_index'} FROM ({indices}))"

    def _build_key_match_sql(self, request: RowRequest) -> str:
        conditions = []
        for index, (column, key_type) in enumerate(zip(request.columns, request.key_types, strict=True)):
            key = build_key_cast_sql(self._wire_sqls[column], column.type, key_type)
            conditions.append(f"{key} = requested.value_{index}")
        return " AND ".join(conditions)

    def _build_daily_counts_sql(self, request: RowRequest, parameters: str) -> str:
        """Send each day's first timestamp, last timestamp, row count and totals. A cutoff time splits its day."""
        assert self._plan.query
        timestamp, *values = (self._wire_sqls[column] for column in request.columns)
        delay = get_visibility_delay(request.columns[0])
        cutoff_times = ["epoch_us(now())", *(anchor for anchor in self._plan.query.anchors if anchor % MICROS_PER_DAY)]
        groups = [build_day_sql(timestamp), *(f"{timestamp} <= {time} - {delay}" for time in cutoff_times)]
        aggregates = [f"min({timestamp})", f"max({timestamp})", "count(*)"]
        aggregates += [build_total_sql(f"{value}::DOUBLE") for value in values]
        names = [f"value_{index}" for index in range(len(aggregates))]
        condition = f"{timestamp} IS NOT NULL{' AND t.is_new = 0' if self._is_source_table else ''}"
        counts = (
            f"SELECT {join_with_commas(aggregates)} FROM {self._from_sql} "
            f"WHERE {condition} AND EXISTS {parameters} GROUP BY {join_with_commas(groups)}"
        )
        return self._build_send_sql([f"t.{name}" for name in names], f"({counts}) t({join_with_commas(names)})")
