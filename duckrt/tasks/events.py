"""The rows that one aggregate reads (its events), each joined to the entity that it belongs to."""

from dataclasses import dataclass

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas
from duckrt.graph.nodes import Graph, build_event_at_sql, build_typed_value_sql, get_node_table_name
from duckrt.schema.availability import build_available_at_sql, build_placeholder_sql, get_availability_column
from duckrt.schema.model import Link, Schema, Table
from duckrt.schema.raw_tables import build_visible_at_sql
from duckrt.schema.types import build_from_wire_sql
from duckrt.tasks.expressions import Aggregate
from duckrt.tasks.paths import Hop, HopPath, find_event_path, find_parent_path
from duckrt.tasks.query import PredictionQuery


def build_hop_join_sql(hop: Hop, start_alias: str, end_alias: str, cutoff_time: int) -> str:
    child_alias = start_alias if hop.is_to_parent else end_alias
    parent_alias = end_alias if hop.is_to_parent else start_alias
    return (
        f"JOIN {get_node_table_name(hop.end_table)} {end_alias} "
        f"ON {child_alias}.{hop.link.field} = {parent_alias}.id AND {end_alias}.visible_at <= {cutoff_time}"
    )


def _find_event_table(schema: Schema, tables: list[Table], via: list[Link]) -> tuple[Table, dict[Table, HopPath]]:
    """Return the one of `tables` that has all the others as ancestors, and its path to each."""
    for event_table in tables:
        paths = {
            table: find_parent_path(schema, event_table, table, via) for table in tables if table is not event_table
        }
        if all(paths.values()):
            return event_table, {table: path for table, path in paths.items() if path}
    raise DuckrtError(
        f"One aggregate reads {' and '.join(table.name for table in tables)}, and neither is the other's "
        "parent. Use one aggregate for each, or give the link between them."
    )


@dataclass
class EventSource:
    aggregate: Aggregate
    entity_table: Table
    path: HopPath  # from `entity_table` to the event table
    parent_paths: dict[Table, HopPath]  # from the event table to each other table that the aggregate reads
    is_late: bool = False  # whether events can arrive after their own time
    has_row_anchors: bool = False  # whether each entity has its own anchor

    @classmethod
    def resolve(cls, aggregate: Aggregate, query: PredictionQuery, schema: Schema) -> "EventSource":
        """Find the join paths of `aggregate`."""
        entity_table = query.target_table
        tables = [table for table in aggregate.tables if table is not entity_table] or [entity_table]
        event_table, parent_paths = _find_event_table(schema, tables, query.via)
        is_entity_date = aggregate.event_time_column is not None and event_table is entity_table and not query.via
        path = () if is_entity_date else find_event_path(schema, entity_table, event_table, query.via)
        return cls(aggregate, entity_table, path, parent_paths)

    @classmethod
    def from_graph(cls, aggregate: Aggregate, query: PredictionQuery, graph: Graph) -> "EventSource":
        """Call `resolve`, and raise an error if the events have no timestamps."""
        source = cls.resolve(aggregate, query, graph.schema)
        time_table = source.time_table
        # A time inherited from the entity does not count, as it would put every event at the entity's creation.
        inherits_time = any(
            link.parent in graph.timed_tables and link.parent is not query.target_table
            for link in graph.schema.get_links_from(time_table)
        )
        if not (time_table.time_column or inherits_time or aggregate.event_time_column):
            raise DuckrtError(
                f"Table '{time_table.name}' has no time column, so its rows cannot fall in a window. "
                f"Give one, like times := ['{time_table.name}.<column>']."
            )
        source.is_late = time_table in graph.late_tables
        source.has_row_anchors = query.anchor_column is not None
        return source

    @property
    def _time_hop_count(self) -> int:
        """The number of hops to the last child table on `path`, whose timestamp is the event's."""
        return max((count for count, hop in enumerate(self.path, 1) if not hop.is_to_parent), default=0)

    @property
    def time_hop(self) -> Hop:
        return self.path[self._time_hop_count - 1]

    @property
    def time_table(self) -> Table:
        return self.time_hop.end_table if self.path else self.entity_table

    @property
    def repeats_rows(self) -> bool:
        """Whether `path` ends with hops to parents, so that an entity can reach one row several times."""
        return self._time_hop_count < len(self.path)

    @property
    def links(self) -> set[Link]:
        return {hop.link for path in (self.path, *self.parent_paths.values()) for hop in path}

    @property
    def late_aliases(self) -> list[str]:
        """The aliases of the aggregate's cells that are written after the event, and that its label waits for."""
        columns = {
            alias: column
            for alias, (_, column) in self.aggregate.column_aliases.items()
            if column.available_at not in (None, self.aggregate.event_time_column)
        }
        # With an anchor for each row, a label that reads only dates means their state at the end of its window.
        reads_only_dates = all(column.available_at is column for column in columns.values())
        return [] if self.has_row_anchors and reads_only_dates else list(columns)

    @property
    def is_delayed(self) -> bool:
        """Whether the aggregate over a window can still change after the window has ended."""
        return self.is_late or bool(self.late_aliases)

    def list_delayed_names(self) -> list[str]:
        """Return what makes the source delayed, for messages."""
        names = [
            table.format_columns(column)
            for table, column in map(self.aggregate.column_aliases.__getitem__, self.late_aliases)
        ]
        return [f"rows of {self.time_table.name}", *names] if self.is_late else names

    def build_masked_columns_sql(self, table_alias: str, cutoff_sql: str) -> str:
        """Select the columns of `build_events_sql`, with each cell as it stood at `cutoff_sql`."""
        masked_columns = [
            f"CASE WHEN {alias}_available_at <= {cutoff_sql} THEN {alias} ELSE {alias}_placeholder END AS {alias}"
            for alias, (_, column) in self.aggregate.column_aliases.items()
            if get_availability_column(column)
        ]
        if not masked_columns:
            return f"{table_alias}.*"
        return f"{table_alias}.* REPLACE ({join_with_commas(masked_columns)})"

    def build_events_sql(self, cutoff_time: int) -> str:
        """Select the events and the aggregate's columns. No row or cell after `cutoff_time` is read.

        The other columns are `entity`, `id`, `event_at` (which places the event in a window) and `visible_at` (its
        arrival). If `is_delayed`, `known_at` is the time of its latest cell, and `is_open` whether any is masked.
        """
        event_alias = f"n{len(self.path)}"
        event_table = self.path[-1].end_table if self.path else self.entity_table
        table_aliases = {self.entity_table: "n0", event_table: event_alias}
        relations = [f"{get_node_table_name(self.entity_table)} n0"]
        for index, hop in enumerate(self.path):
            relations.append(build_hop_join_sql(hop, f"n{index}", f"n{index + 1}", cutoff_time))
        for table, path in self.parent_paths.items():
            child_alias = event_alias
            for index, hop in enumerate(path):
                parent_alias = f"parent{table.index}_{index}"
                relations.append(f"LEFT {build_hop_join_sql(hop, child_alias, parent_alias, cutoff_time)}")
                child_alias = parent_alias
            table_aliases[table] = child_alias

        visible_at_sql = f"n{self._time_hop_count}.visible_at"
        event_time_sql = build_event_at_sql(f"n{self._time_hop_count}", self.is_late)
        value_columns = []
        available_at_sqls = {}  # repeated below, since DuckDB cannot reuse an alias that contains a subquery
        for alias, (table, column) in self.aggregate.column_aliases.items():
            value_columns.append(f"{build_typed_value_sql(column, table_aliases[table], str(cutoff_time))} AS {alias}")
            if available_at_sql := build_available_at_sql(column, table_aliases[table]):
                placeholder_sql = build_from_wire_sql(build_placeholder_sql(column, table_aliases[table]), column.type)
                available_at_sqls[alias] = available_at_sql
                value_columns.append(f"{available_at_sql} AS {alias}_available_at")
                value_columns.append(f"{placeholder_sql} AS {alias}_placeholder")
            if column is self.aggregate.event_time_column:
                event_time_sql = build_visible_at_sql(column, table_aliases[table])
                visible_at_sql = f"greatest({visible_at_sql}, {event_time_sql})" if self.is_late else event_time_sql
        if self.is_delayed:
            conditions = {alias: f"{available_at_sqls[alias]} <= {cutoff_time}" for alias in self.late_aliases}
            time_sqls = [f"CASE WHEN {sql} THEN {available_at_sqls[alias]} END" for alias, sql in conditions.items()]
            value_columns.append(f"greatest({join_with_commas([visible_at_sql, *time_sqls])}) AS known_at")
            value_columns.append(f"({' AND '.join(['true', *conditions.values()])}) IS NOT true AS is_open")
        columns = [
            "n0.id AS entity",
            f"{visible_at_sql} AS visible_at",
            f"{event_time_sql} AS event_at",
            f"{event_alias}.id AS id",
            *value_columns,
        ]
        return (
            f"SELECT {join_with_commas(columns)} FROM {' '.join(relations)} "
            f"WHERE {event_time_sql} <= {cutoff_time} AND n0.visible_at <= {cutoff_time}"
        )
