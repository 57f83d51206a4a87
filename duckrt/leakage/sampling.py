"""Reads a bounded sample of a table's rows (the entities), and all the child rows that refer to them.

Entities are selected by a hash of their key, among the rows visible at the anchor, so later rows cannot change the
selection.
"""

from dataclasses import dataclass, field

import numpy as np

from duckrt.common.compute_once import once_property
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from duckrt.leakage.name_heuristics import is_event_table
from duckrt.schema.model import Column, Link, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_join_condition_sql, build_number_sql, build_visible_at_sql
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES, TypeFamily

SAMPLE_SIZE = 4000

# Each path loads the child rows of as many sampled entities as fit in the budget, within the entity count limits.
VISIBLE_ROW_BUDGET = 20_000  # child rows up to the anchor
TOTAL_ROW_BUDGET = 3 * VISIBLE_ROW_BUDGET  # including those after the anchor
MIN_ENTITY_COUNT = 40
MAX_ENTITY_COUNT = 800
MAX_ROWS_PER_ENTITY = 5000

MAX_CHILD_COLUMNS = 40
MAX_JOINED_PARENTS = 3
MAX_PRICE_COLUMNS = 2  # for each joined parent
MAX_HASHED_TEXT_LENGTH = 100

ColumnValues = dict[Column, np.ndarray]


def build_numeric_value_sql(column: Column, alias: str) -> str:
    """Encode any column as a DOUBLE: its number, the time at which its date becomes visible, or its text's hash."""
    if column.family in DATETIME_FAMILIES:
        return f"{build_visible_at_sql(column, alias)}::DOUBLE"
    if column.family in (*NUMERIC_FAMILIES, TypeFamily.BOOLEAN):
        return build_number_sql(column, alias)
    text = f"lower(trim(left({alias}.{column.field}, {MAX_HASHED_TEXT_LENGTH})))"
    # The shift leaves 52 bits, which a DOUBLE represents exactly.
    return f"CASE WHEN {text} <> '' THEN (hash({text}) >> 12)::DOUBLE END"


def fetch_column_values(
    raw_tables: RawTables, aliases: dict[Column, str], from_sql: str, *expressions: str
) -> tuple[list[np.ndarray], ColumnValues]:
    """Fetch `expressions`, and the numeric encoding of each column in `aliases`, which gives its table's alias."""
    selected = [*expressions, *(build_numeric_value_sql(column, alias) for column, alias in aliases.items())]
    select_list = join_with_commas(f"{sql} AS v{index}" for index, sql in enumerate(selected))
    arrays = list(raw_tables.workspace.fetch_arrays(f"SELECT {select_list} {from_sql}").values())
    return arrays[: len(expressions)], dict(zip(aliases, arrays[len(expressions) :], strict=True))


@dataclass
class ChildRows:
    """The rows of `table` that refer to sampled entities through `links`, sorted by entity and then by time."""

    table: Table
    links: tuple[Link, ...]
    has_visible_rows: np.ndarray  # (sample_size,) whether all of the entity's rows up to the anchor were loaded
    has_all_rows: np.ndarray  # (sample_size,) whether those after the anchor were loaded too
    entity_index: np.ndarray  # (row_count,)
    time: np.ndarray  # (row_count,)
    values: ColumnValues  # each (row_count,)
    column_names: dict[Column, str]  # qualified, for messages
    numeric_columns: list[Column]

    @once_property
    def is_timed(self) -> bool:
        return bool(len(self.time)) and self.time.max() > MIN_TIMESTAMP

    @once_property
    def first_row_indices(self) -> np.ndarray:
        """The index of the first row of each entity that has rows."""
        return np.flatnonzero(np.diff(self.entity_index, prepend=-1))


@dataclass
class _ChildQuery:
    """The parts of the query for a `ChildRows`, in which the sample has the alias `entity`."""

    child_alias: str = "entity"
    joins: str = ""  # determine the rows and their time
    price_joins: str = ""  # only add columns, so counting rows omits them
    time_sql: str | None = None
    aliases: dict[Column, str] = field(default_factory=dict)
    column_names: dict[Column, str] = field(default_factory=dict)
    numeric_columns: list[Column] = field(default_factory=list)

    def add_columns(self, table: Table, columns: list[Column], alias: str) -> None:
        self.aliases |= dict.fromkeys(columns, alias)
        self.column_names |= {column: table.format_columns(column) for column in columns}


class EntitySample:
    """Up to SAMPLE_SIZE rows of `table`. They are in the workspace table `table_name`, which the caller drops."""

    def __init__(self, schema: Schema, raw_tables: RawTables, table: Table) -> None:
        self.schema = schema
        self.raw_tables = raw_tables
        self.table = table
        self.table_name = raw_tables.workspace.allocate_table_name("sampled_entities")
        key_fields = join_with_commas(column.field for column in schema.get_links_to(table)[0].parent_columns)
        raw_tables.workspace.create_table(
            self.table_name,
            f"SELECT row_number() OVER (ORDER BY hash({key_fields})) - 1 AS entity_index, * "
            f"FROM (FROM {raw_tables.build_visible_rows_sql(table)} ORDER BY hash({key_fields}) LIMIT {SAMPLE_SIZE})",
        )
        visible_at_sql = f"{MIN_TIMESTAMP}::BIGINT"
        if table.time_column:
            visible_at_sql = f"coalesce({build_visible_at_sql(table.time_column, 'entity')}, {MIN_TIMESTAMP})"
        columns = [] if table.derived_from else self._list_columns(table, ())
        (self.visible_at,), self.values = fetch_column_values(
            raw_tables,
            dict.fromkeys(columns, "entity"),
            f"FROM {self.table_name} entity ORDER BY entity_index",
            visible_at_sql,
        )

    def __len__(self) -> int:
        return len(self.visible_at)

    def fetch_child_rows(self, *links: Link) -> ChildRows:
        """Load the rows that are one or two `links` below the sampled entities."""
        query = self._join_children(links)
        self._join_other_parents(query, links)
        time_sql = query.time_sql or f"{MIN_TIMESTAMP}::BIGINT"
        cutoff_time = MAX_TIMESTAMP if self.raw_tables.cutoff_time is None else self.raw_tables.cutoff_time
        has_visible_rows, has_all_rows = self._select_entities(query.joins, time_sql, cutoff_time)

        # One digit for each entity: 0 loads no rows, 1 those up to the anchor, 2 all. A string literal costs less than
        # binding a table of arrays, which takes longer than the query.
        load_levels = "".join(map(str, (has_visible_rows.astype(int) + has_all_rows).tolist())).rstrip("0")
        entities_sql = (
            f"(FROM (SELECT *, substring('{load_levels}', entity_index + 1, 1) AS load_level FROM {self.table_name}) "
            "WHERE load_level > '0')"
        )
        (entity_index, time), values = fetch_column_values(
            self.raw_tables,
            query.aliases,
            f"FROM {entities_sql} entity{query.joins}{query.price_joins} "
            f"WHERE {time_sql} <= if(load_level = '2', {MAX_TIMESTAMP}, {cutoff_time})",
            "entity.entity_index",
            time_sql,
        )
        # The last column breaks ties in time, so that the order does not depend on how the rows were stored.
        order = np.lexsort((*list(values.values())[-1:], time, entity_index))
        return ChildRows(
            table=links[-1].child,
            links=links,
            has_visible_rows=has_visible_rows,
            has_all_rows=has_all_rows,
            entity_index=entity_index[order],
            time=time[order],
            values={column: array[order].astype(float) for column, array in values.items()},
            column_names=query.column_names,
            numeric_columns=query.numeric_columns,
        )

    def _list_columns(self, table: Table, followed_links: tuple[Link, ...]) -> list[Column]:
        """List the value columns of `table`, and its single-column foreign keys other than `followed_links`."""
        foreign_keys = [
            link.columns[0]
            for link in self.schema.get_links_from(table)
            if len(link.columns) == 1 and link not in followed_links
        ]
        return list(dict.fromkeys([*self.schema.get_value_columns(table), *foreign_keys]))

    def _join_children(self, links: tuple[Link, ...]) -> _ChildQuery:
        query = _ChildQuery()
        for depth, link in enumerate(links):
            alias = f"child_{depth}"
            condition = build_join_condition_sql(link, alias, query.child_alias)
            query.joins += f" JOIN {self.raw_tables.build_all_rows_sql(link.child)} {alias} ON {condition}"
            query.child_alias = alias
            if link.child.time_column:
                query.time_sql = build_visible_at_sql(link.child.time_column, alias)
        table = links[-1].child
        columns = [*self._list_columns(table, links)[:MAX_CHILD_COLUMNS], *table.key_columns[:1]]
        query.add_columns(table, [column for column in columns if column not in links[-1].columns], query.child_alias)
        query.numeric_columns = [
            column
            for column in self.schema.get_value_columns(table)
            if column in query.aliases and column.family in NUMERIC_FAMILIES
        ]
        return query

    def _join_other_parents(self, query: _ChildQuery, links: tuple[Link, ...]) -> None:
        """Join the parents that supply a time or prices: an order line has its order's date and its product's price."""
        schema = self.schema
        table = links[-1].child
        parent_links = [
            link
            for link in schema.get_links_from(table)
            if link not in links and link.parent not in (table, self.table)
        ]
        parent_links.sort(key=lambda link: not is_event_table(schema, link.parent))
        for link in parent_links[:MAX_JOINED_PARENTS]:
            parent = link.parent
            alias = f"parent_{link.index}"
            condition = build_join_condition_sql(link, query.child_alias, alias)
            join_sql = f" LEFT JOIN {self.raw_tables.build_all_rows_sql(parent)} {alias} ON {condition}"
            price_columns = [
                column
                for column in schema.get_value_columns(parent)
                if column.family is TypeFamily.FLOAT and column not in query.aliases
            ][:MAX_PRICE_COLUMNS]
            if query.time_sql is None and parent.time_column:
                query.joins += join_sql
                query.time_sql = build_visible_at_sql(parent.time_column, alias)
            elif price_columns and not is_event_table(schema, parent):
                query.price_joins += join_sql
                query.add_columns(parent, price_columns, alias)
                query.numeric_columns += price_columns

    def _select_entities(self, joins: str, time_sql: str, cutoff_time: int) -> tuple[np.ndarray, np.ndarray]:
        """Apply the row budgets. Returns `has_visible_rows` and `has_all_rows` of `ChildRows`."""
        counts = self.raw_tables.workspace.fetch_arrays(
            f"SELECT entity.entity_index, count(*) FILTER ({time_sql} <= {cutoff_time}) AS visible_count, "
            f"count(*) AS total_count FROM {self.table_name} entity{joins} "
            f"WHERE {time_sql} IS NOT NULL GROUP BY entity.entity_index"
        )
        visible_counts = np.zeros(len(self), np.int64)
        total_counts = np.zeros(len(self), np.int64)
        visible_counts[counts["entity_index"]] = counts["visible_count"]
        total_counts[counts["entity_index"]] = counts["total_count"]

        is_eligible = visible_counts <= MAX_ROWS_PER_ENTITY
        rank = np.cumsum(is_eligible & (visible_counts > 0))
        is_guaranteed = rank <= MIN_ENTITY_COUNT
        fits_visible_budget = np.cumsum(visible_counts * is_eligible) <= VISIBLE_ROW_BUDGET
        has_visible_rows = is_eligible & (rank <= MAX_ENTITY_COUNT) & (is_guaranteed | fits_visible_budget)

        is_fully_eligible = has_visible_rows & (total_counts <= MAX_ROWS_PER_ENTITY)
        fits_total_budget = np.cumsum(total_counts * is_fully_eligible) <= TOTAL_ROW_BUDGET
        return has_visible_rows, is_fully_eligible & (is_guaranteed | fits_total_budget)
