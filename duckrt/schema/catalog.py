"""The planner's view of the caller's database: names, types and constraints, but no rows.

A second connection lists the committed catalog. Each table that a call uses is then described in the caller's own
session, which also sees TEMP tables, data frames and uncommitted changes.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import duckdb

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.common.sql_settings import SqlSettings
from duckrt.common.sql_text import quote_identifier
from duckrt.schema.attached_constraints import read_attached_foreign_keys
from duckrt.schema.descriptions import BindMode, DescriptionsRequired, TableDescription
from duckrt.schema.model import Column, Link, Provenance, Schema, Table
from duckrt.schema.prediction_views import TablePath, find_opaque_views
from duckrt.schema.references import QualifiedName, parse_qualified_name

# The catalog functions give only the innermost name of a nested schema. Join to this with SCHEMA_PATH_JOIN_SQL.
SCHEMA_PATHS_SQL = """
WITH RECURSIVE schemas AS MATERIALIZED (FROM duckdb_schemas()), schema_paths(database_oid, schema_oid, schema_path) AS (
    SELECT database_oid, oid, [database_name, schema_name] FROM schemas WHERE parent_schema_oid IS NULL
    UNION ALL
    SELECT child.database_oid, child.oid, schema_path || [child.schema_name]
    FROM schemas child JOIN schema_paths parent
    ON child.database_oid = parent.database_oid AND child.parent_schema_oid = parent.schema_oid)"""
SCHEMA_PATH_JOIN_SQL = "JOIN schema_paths USING (database_oid, schema_oid)"

# The result is one JSON string, so that every host can fetch it in the same way.
CATALOG_SQL = f"""{SCHEMA_PATHS_SQL},
columns AS MATERIALIZED (
    SELECT database_oid, schema_oid, table_name, column_name, column_index, data_type, comment
    FROM duckdb_columns() WHERE NOT internal AND database_name NOT IN ('system', 'temp')),
views AS MATERIALIZED (FROM duckdb_views() WHERE NOT internal AND NOT temporary)
SELECT json_object(
    'databases', (SELECT json_group_object(database_name, type) FROM duckdb_databases()),
    'tables', (
        SELECT coalesce(list({{'path': path, 'columns': columns}} ORDER BY path), []) FROM (
            SELECT schema_path || [table_name] AS path, list([column_name, data_type] ORDER BY column_index) AS columns
            FROM columns {SCHEMA_PATH_JOIN_SQL} GROUP BY ALL)),
    'views', (
        SELECT coalesce(list({{'path': schema_path || [view_name], 'sql': sql}} ORDER BY schema_path, view_name), [])
        FROM views {SCHEMA_PATH_JOIN_SQL}),
    'comments', (
        SELECT coalesce(list({{'path': path, 'column': column_name, 'text': comment}} ORDER BY path, column_name), [])
        FROM (SELECT *, schema_path || [table_name] AS path FROM (
            SELECT database_oid, schema_oid, table_name, column_name, comment FROM columns
            UNION ALL SELECT database_oid, schema_oid, table_name, NULL, comment FROM duckdb_tables()
            UNION ALL SELECT database_oid, schema_oid, view_name, NULL, comment FROM views
        ) {SCHEMA_PATH_JOIN_SQL} WHERE comment <> '')),
    'constraints', (
        SELECT coalesce(list({{'path': schema_path || [table_name], 'type': constraint_type,
                     'columns': constraint_column_names, 'parent_path': schema_path || [referenced_table],
                     'parent_columns': referenced_column_names}} ORDER BY constraint_index), [])
        FROM duckdb_constraints() {SCHEMA_PATH_JOIN_SQL}
        WHERE constraint_type IN ('PRIMARY KEY', 'UNIQUE', 'FOREIGN KEY'))
)::VARCHAR"""

_DEFAULT_SCHEMAS = ("main", "public")  # of DuckDB and SQLite, and of PostgreSQL
_SEARCH_PATH_ENTRY_PATTERN = re.compile(r'(?:"[^"]*"|[^,"])+')
_DECLARED = Provenance("declared")


def _lowercase_path(path: Sequence[str]) -> tuple[str, ...]:
    return tuple(part.lower() for part in path)


@dataclass
class Catalog:
    """Resolves table names. A `home` parameter is the path of a table whose schema is searched first."""

    listing: dict[str, Any]  # the result of CATALOG_SQL
    database: str
    search_path_setting: str
    descriptions: dict[str, TableDescription]  # by SQL name
    run_query: Callable[[str], str]  # on the second connection
    settings: SqlSettings = field(default_factory=dict)  # those of the caller that differ from the defaults
    paths: dict[str, TablePath] = field(default_factory=dict)  # of the committed tables, by SQL name

    def __post_init__(self) -> None:
        self._columns_by_path = {tuple(table["path"]): table["columns"] for table in self.listing["tables"]}
        self._paths_by_lowercase = {_lowercase_path(path): path for path in self._columns_by_path}
        self._view_definitions = {tuple(view["path"]): view["sql"] or "" for view in self.listing["views"]}
        self.paths = {quote_identifier(*path): path for path in self._columns_by_path}
        self._comments = {(tuple(entry["path"]), entry["column"]): entry["text"] for entry in self.listing["comments"]}
        self.search_path = self._parse_search_path()

    def _parse_search_path(self) -> list[tuple[str, ...]]:
        """Return the paths of the schemas in which DuckDB looks for an unqualified name, current schema first."""
        database_names = _lowercase_path(list(self.listing["databases"]))
        schema_paths = []
        for entry in map(parse_qualified_name, _SEARCH_PATH_ENTRY_PATTERN.findall(self.search_path_setting)):
            has_database = len(entry) > 1 and entry[0].lower() in database_names
            schema_paths.append(entry if has_database else (self.database, *entry))
        return [*schema_paths, (self.database, "main")]

    def require_descriptions(self, sql_names: list[str]) -> None:
        """Raise DescriptionsRequired unless all of `sql_names` have been probed."""
        if missing_names := sorted(set(sql_names) - self.descriptions.keys()):
            raise DescriptionsRequired(missing_names)
        if unverified_names := sorted(set(filter(self._needs_key_scan, sql_names))):
            raise DescriptionsRequired(unverified_names, BindMode.SCAN)

    def describe(self, sql_name: str) -> TableDescription:
        """Describe a table or a parenthesized query that an argument refers to. It may itself call duckrt."""
        self.require_descriptions([sql_name])
        if self.descriptions[sql_name].is_probe_only:
            raise DescriptionsRequired([sql_name], BindMode.NESTED)
        return self.descriptions[sql_name]

    def locate_table(self, name: QualifiedName, home: TablePath | None = None) -> TablePath | None:
        """Return the path of the committed table `name`: in the schema of `home`, or else on the search path."""
        schema_paths: list[tuple[str, ...]]
        if len(name) == 1:
            schema_paths = [home[:-1], *self.search_path] if home else self.search_path
        else:
            qualifier = _lowercase_path(name[:-1])
            # The qualifier is a whole schema path, one without its catalog, or only a catalog.
            schema_paths = [qualifier, *(path for path in self.search_path if _lowercase_path(path[1:]) == qualifier)]
            schema_paths.append((self.database, *qualifier))
            schema_paths += [path for path in self.search_path if _lowercase_path(path[:1]) == qualifier]
            if len(qualifier) == 1:
                schema_paths += [(*qualifier, schema_name) for schema_name in _DEFAULT_SCHEMAS]
        for schema_path in schema_paths:
            if path := self._paths_by_lowercase.get(_lowercase_path((*schema_path, name[-1]))):
                return path
        return None

    def list_candidate_names(self, name: QualifiedName, home: TablePath | None = None) -> list[str]:
        """Return the SQL names that `name` may refer to in the caller's session, in order of precedence.

        Only the last can be a CTE.
        """
        is_unqualified = len(name) == 1
        sql_names = [quote_identifier("temp", "main", *name)] if is_unqualified else []
        if path := self.locate_table(name, home):
            return [*sql_names, quote_identifier(*path)]
        if is_unqualified:
            # The table may have been created in the caller's open transaction.
            sql_names.append(quote_identifier(*self.search_path[0], *name))
        return [*sql_names, quote_identifier(*name)]

    def resolve_name(self, name: QualifiedName, home: TablePath | None = None) -> str | None:
        """Return the first candidate SQL name that the caller's session can read, or None."""
        sql_names = self.list_candidate_names(name, home)
        self.require_descriptions(sql_names)
        for sql_name in sql_names:
            description = self.describe(sql_name)
            if not description.error:
                return sql_name
            if description.calls_duckrt:
                break
        return None

    def build_missing_table_error(self, name: QualifiedName, home: TablePath | None) -> DuckrtError:
        """Return the error for a `name` that `resolve_name` could not resolve."""
        for sql_name in self.list_candidate_names(name, home):
            description = self.descriptions[sql_name]
            if description.calls_duckrt or sql_name in self.paths:
                return DuckrtError(f"Table '{name[-1]}' cannot be read: {description.error_reason}")
        same_name_paths = [path for path in self._columns_by_path if path[-1].lower() == name[-1].lower()]
        if same_name_paths:
            suggestion = f"Did you mean '{'.'.join(same_name_paths[0])}'?"
        else:
            suggestion = format_suggestion(name[-1], (path[-1] for path in self._columns_by_path))
        return DuckrtError(
            f"There is no table '{'.'.join(name)}'. {suggestion} (A CTE cannot be named here; make it a view.)"
        )

    def list_tables_in_schema(self, schema_path: tuple[str, ...]) -> list[str]:
        """Return the SQL names of the committed tables and views in a schema, except views that call duckrt."""
        paths = {
            sql_name: path
            for sql_name, path in self.paths.items()
            if _lowercase_path(path[:-1]) == _lowercase_path(schema_path)
        }
        opaque_views = find_opaque_views(self._view_definitions)
        opaque_names = [sql_name for sql_name, path in paths.items() if path in opaque_views]
        self.require_descriptions(opaque_names)
        excluded_names = {sql_name for sql_name in opaque_names if not self.descriptions[sql_name].is_data}
        return [sql_name for sql_name in paths if sql_name not in excluded_names]

    def build_table(self, sql_name: str, name: str) -> Table:
        """Build a Table from the caller's description if there is one, and otherwise from the committed catalog."""
        description = self.descriptions.get(sql_name)
        definitions = description.columns if description else self._columns_by_path[self.paths[sql_name]]
        columns = [Column(column_name, sql_type, index) for index, (column_name, sql_type) in enumerate(definitions)]
        path = self.paths.get(sql_name, ())
        table = Table(name, sql_name, columns, comment=self._comments.get((path, None), ""))
        for column in columns:
            column.comment = self._comments.get((path, column.name), "")
        if description and self._has_valid_primary_key(sql_name):
            table.key_columns = tuple(map(table.get_column, description.primary_key))
            table.key_provenance = _DECLARED
        return table

    def _is_base_table(self, sql_name: str) -> bool:
        return sql_name in self.paths and self.paths[sql_name] not in self._view_definitions

    def _needs_key_scan(self, sql_name: str) -> bool:
        description = self.descriptions[sql_name]
        return bool(description.primary_key) and description.scanned_path is None and not self._is_base_table(sql_name)

    def _has_valid_primary_key(self, sql_name: str) -> bool:
        """A view inherits a primary key only if it has all of the key's columns, and repeats no row."""
        description = self.descriptions[sql_name]
        if not description.scanned_path:
            return bool(description.primary_key) and self._is_base_table(sql_name)
        name = parse_qualified_name(sql_name)
        is_scanned_table = _lowercase_path(description.scanned_path[-1:]) == _lowercase_path(name[-1:])
        if is_scanned_table and quote_identifier(*description.scanned_path) not in self.paths:
            return True  # a TEMP or uncommitted table, whose constraints are not listed
        return any(
            constraint["type"] == "PRIMARY KEY"
            and constraint["path"] == list(description.scanned_path)
            and len(constraint["columns"]) == len(description.primary_key)
            for constraint in self.listing["constraints"]
        )

    def apply_constraints(self, schema: Schema) -> None:
        """Add the keys and links that PRIMARY KEY, UNIQUE and FOREIGN KEY constraints declare to `schema`."""
        tables_by_path = {
            _lowercase_path(self.paths[table.sql_name]): table
            for table in schema.tables
            if table.sql_name in self.paths
        }
        constraints = list(self.listing["constraints"])
        for database in sorted({self.paths[table.sql_name][0] for table in tables_by_path.values()}):
            constraints += read_attached_foreign_keys(database, self.listing["databases"][database], self.run_query)
        # Primary keys come first, so that they take precedence over UNIQUE constraints.
        for constraint in sorted(constraints, key=lambda entry: entry["type"] != "PRIMARY KEY"):
            table = tables_by_path.get(_lowercase_path(constraint["path"]))
            if table is None or not all(map(table.find_column, constraint["columns"])):
                continue
            columns = tuple(map(table.get_column, constraint["columns"]))
            if constraint["type"] == "FOREIGN KEY":
                if parent := tables_by_path.get(_lowercase_path(constraint["parent_path"])):
                    parent_columns = tuple(map(parent.get_column, constraint["parent_columns"]))
                    schema.links.append(Link(table, columns, parent, parent_columns, _DECLARED))
            elif not table.key_columns:
                table.key_columns = columns
                table.key_provenance = _DECLARED


def read_declared_schema(connection: duckdb.DuckDBPyConnection) -> Schema:
    """Return the tables and views in the current schema of `connection`, with declared keys and links only.

    Tables are in name order, and links are in declaration order. No indices are assigned.
    """

    def run_query(sql: str) -> str:
        return connection.execute(sql).fetchall()[0][0]

    database, search_path = connection.execute("SELECT current_database(), current_setting('search_path')").fetchall()[
        0
    ]
    catalog = Catalog(json.loads(run_query(CATALOG_SQL)), database, search_path, {}, run_query)
    while True:
        try:
            sql_names = catalog.list_tables_in_schema(catalog.search_path[0])
            break
        except DescriptionsRequired as required:
            for sql_name in required.tables:
                plan = json.loads(run_query(f"SELECT {required.mode.build_plan_sql(sql_name)}"))
                description = catalog.descriptions.get(sql_name, TableDescription())
                catalog.descriptions[sql_name] = description.with_plan(plan, required.mode)
    schema = Schema([catalog.build_table(sql_name, catalog.paths[sql_name][-1]) for sql_name in sql_names])
    catalog.apply_constraints(schema)
    return schema
