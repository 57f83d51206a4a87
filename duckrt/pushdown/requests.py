"""Selects the tables whose transfer a statement defers, and lists the row requests that it can serve for them."""

import json
from dataclasses import dataclass
from typing import Literal

from duckrt.schema.catalog import SCHEMA_PATH_JOIN_SQL, SCHEMA_PATHS_SQL, Catalog
from duckrt.schema.collations import has_collated_link
from duckrt.schema.date_links import is_named_like_date_dimension
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.types import DATETIME_FAMILIES, get_type_family, get_wire_type
from duckrt.tasks.daily_counts import list_summed_columns
from duckrt.tasks.query import PredictionQuery, QueryType, TaskType

LARGE_TABLE_ROW_COUNT = 100_000  # transferring a smaller table is faster than searching it
MAX_TIME_COLUMN_COUNT = 3  # candidates, in one table, for the stored model's time column

# Only native tables are deferred. A view, a data frame or another engine's table may be slow, or may return other
# rows, when it is read again.
_TABLE_SIZES_SQL = f"""{SCHEMA_PATHS_SQL}
SELECT to_json(coalesce(list({{'path': schema_path || [table_name], 'rows': estimated_size}}), []))::VARCHAR
FROM duckdb_tables() {SCHEMA_PATH_JOIN_SQL}
WHERE database_name IN (SELECT database_name FROM duckdb_databases() WHERE type = 'duckdb')"""


@dataclass(frozen=True)
class RowRequest:
    """A parameterized request for rows of `table`. By `kind`, the statement returns:

    - whole: all rows;
    - picked: the query rows;
    - keys: the rows whose `columns` match one of the given keys;
    - periods: the rows whose time column, `columns[0]`, is in one of the given inclusive ranges;
    - span: for each day, the minimum, maximum and count of that time column, and the totals of the other `columns`.
    """

    table: Table
    kind: Literal["whole", "picked", "keys", "periods", "span"]
    columns: tuple[Column, ...] = ()
    key_types: tuple[str, ...] = ()  # the SQL types of the keys that `columns` are compared with

    @classmethod
    def by_keys(cls, table: Table, columns: tuple[Column, ...], key_columns: tuple[Column, ...]) -> "RowRequest":
        return cls(table, "keys", columns, tuple(column.type for column in key_columns))

    @property
    def wire_types(self) -> list[str]:
        """The types of the request's parameters."""
        return ["BIGINT", "BIGINT"] if self.kind == "periods" else list(map(get_wire_type, self.key_types))


def select_deferred_tables(query: PredictionQuery, schema: Schema, catalog: Catalog) -> dict[Table, int]:
    """Return the tables whose transfer is worth deferring, with their estimated row counts."""
    # Requests match keys bytewise.
    if not _supports_pushdown(query) or has_collated_link(schema.links):
        return {}
    row_counts = {tuple(entry["path"]): entry["rows"] for entry in json.loads(catalog.run_query(_TABLE_SIZES_SQL))}
    # A derived entity exists from its first source row, which can be anywhere in the source table.
    required_tables = {table.derived_from for table in schema.tables}
    # Date keys are decoded through their whole dimension.
    required_tables |= {table for table in schema.tables if is_named_like_date_dimension(table)}
    # Random labels are sampled from all rows of the target table, unless they become available in its time order.
    if query.query_type is not QueryType.FILL_IN or query.anchors or query.known_at:
        required_tables.add(query.target_table)
    deferred_tables = {}
    for table in schema.tables:
        row_count = row_counts.get(catalog.paths.get(table.sql_name, ()), -1)
        if row_count > LARGE_TABLE_ROW_COUNT and table not in required_tables and not table.derived_from:
            deferred_tables[table] = row_count
    return deferred_tables


def _supports_pushdown(query: PredictionQuery) -> bool:
    # Candidate generation reads the interactions of all entities, and per-row anchors share no label windows.
    if query.task_type not in (TaskType.BINARY, TaskType.REGRESSION) or query.anchor_column:
        return False
    return not query.target_table.derived_from and bool(query.row_filter or query.new_rows)


def list_row_requests(
    table: Table, transferred_columns: list[Column], schema: Schema, query: PredictionQuery
) -> list[RowRequest]:
    """Return the requests that the statement must be able to serve for the deferred `table`."""
    requests = [RowRequest(table, "whole")]
    if table is query.target_table:
        requests.append(RowRequest(table, "picked"))
    for link in schema.get_links_from(table):
        requests.append(RowRequest.by_keys(table, link.columns, link.parent_columns))
    for link in schema.get_links_to(table):
        requests.append(RowRequest.by_keys(table, link.parent_columns, link.parent_columns))
    time_columns = [column for column in transferred_columns if get_type_family(column.type) in DATETIME_FAMILIES]
    time_columns.sort(key=lambda column: column is not table.time_column)
    summed_columns = list_summed_columns(query, table)
    for column in time_columns[:MAX_TIME_COLUMN_COUNT]:
        requests += [RowRequest(table, "periods", (column,)), RowRequest(table, "span", (column, *summed_columns))]
    return list(dict.fromkeys(requests))
