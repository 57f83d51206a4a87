"""Builds the schema of one call from the catalog and the call's arguments, without reading rows."""

from duckrt.common.errors import DuckrtError
from duckrt.schema.catalog import Catalog
from duckrt.schema.descriptions import BindMode, DescriptionsRequired
from duckrt.schema.inference import propose_schema
from duckrt.schema.keys import infer_unread_table_key
from duckrt.schema.model import Schema, Table
from duckrt.schema.options import SchemaOptions
from duckrt.schema.overrides import apply_overrides
from duckrt.schema.references import QualifiedName
from duckrt.schema.table_scope import TableScope

MAX_TABLES = 200
MAX_COLUMNS = 2000
# rt_schema() reads the rows of tables that have no links only if there are at most this many.
MAX_UNLINKED_TABLES = 8


class SchemaBuilder:
    """The tables in scope for a call, with their declared, given and proposed keys, links and time columns."""

    def __init__(self, catalog: Catalog, options: SchemaOptions, query_table_names: list[QualifiedName]) -> None:
        """`query_table_names` are the tables that the prediction query references, with the target table first."""
        scope = TableScope(catalog, options, query_table_names)
        self.catalog = catalog
        self.options = options
        self.schema = scope.schema
        self.home = scope.home  # the target table's path, whose schema is searched first
        catalog.apply_constraints(self.schema)
        self.exclusions = apply_overrides(scope)
        propose_schema(self.schema, scope.target_table, self.exclusions, options.infer)

    def build_reachable_schema(self, required_tables: list[Table]) -> Schema:
        """Return the schema of the tables that a prediction query on `required_tables[0]` can reach.

        rt_schema() has no query and passes an empty list. The tables that it does not read become `unread_tables`.
        """
        tables = self._select_query_tables(required_tables) if required_tables else self._select_inspected_tables()
        self._require_descriptions(tables)
        self._apply_collations(tables)
        links = [link for link in self.schema.links if link.child in tables and link.parent in tables]
        schema = Schema(list(tables), links)
        if not required_tables:
            schema.unread_tables = [table for table in self.schema.tables if table not in tables]
            for table in schema.unread_tables:
                infer_unread_table_key(table)
        schema.assign_indices()
        return schema

    def _select_query_tables(self, required_tables: list[Table]) -> set[Table]:
        target_table = required_tables[0]
        tables = self.schema.find_reachable_tables(target_table, required_tables)
        if len(tables) > MAX_TABLES:
            raise DuckrtError(
                f"{len(tables)} tables link to '{target_table.name}', over the limit of {MAX_TABLES}. "
                "Choose some with tables := [...]."
            )
        if wide_tables := _flag_wide_tables(tables):
            raise DuckrtError(wide_tables[0].error_message)
        return tables

    def _select_inspected_tables(self) -> set[Table]:
        """Return the tables that rt_schema() reads, because their rows could change what is inferred."""
        tables = set(self.schema.tables)
        linked_tables = {table for link in self.schema.links for table in (link.child, link.parent)}
        unlinked_tables = tables - linked_tables
        if len(unlinked_tables) > MAX_UNLINKED_TABLES and self.options.tables is None:
            tables = linked_tables | {table for table in unlinked_tables if table.sql_name not in self.catalog.paths}
        return tables.difference(_flag_wide_tables(tables))

    def _apply_collations(self, tables: set[Table]) -> None:
        """Set `Column.collation` on the VARCHAR columns of `tables`."""
        descriptions = self.catalog.descriptions
        text_tables = [
            table
            for table in tables
            if table.sql_name in descriptions and any(column.type == "VARCHAR" for column in table.columns)
        ]
        if sql_names := {table.sql_name for table in text_tables if descriptions[table.sql_name].collations is None}:
            raise DescriptionsRequired(sorted(sql_names), BindMode.COLLATE)
        for table in text_tables:
            collations = dict(enumerate(descriptions[table.sql_name].collations or ()))
            for column in table.columns:
                if column.type == "VARCHAR":
                    collation = collations.get(column.index) or self.catalog.settings.get("default_collation", "")
                    column.collation = collation.lower()

    def _require_descriptions(self, tables: set[Table]) -> None:
        """Ensure that the plan uses the caller's view of `tables`, which may differ from the committed catalog."""
        catalog = self.catalog
        paths = [catalog.paths[table.sql_name] for table in tables if table.sql_name in catalog.paths]
        sql_names = [sql_name for path in paths for sql_name in catalog.list_candidate_names(path[-1:], path)]
        catalog.require_descriptions(sql_names)


def _flag_wide_tables(tables: set[Table]) -> list[Table]:
    """Set `error_message` on the tables that have more than MAX_COLUMNS columns, and return them."""
    wide_tables = [table for table in tables if len(table.columns) > MAX_COLUMNS]
    for table in wide_tables:
        table.error_message = (
            f"Table '{table.name}' has over {MAX_COLUMNS:,} columns. Use a view of fewer, or exclude it."
        )
    return wide_tables
