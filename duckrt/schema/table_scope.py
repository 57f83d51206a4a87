"""Determines which tables are in scope for a call, and resolves references to their columns."""

from duckrt.common.errors import DuckrtError
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.nested_values import is_nested_type
from duckrt.schema.options import SchemaOptions
from duckrt.schema.references import ColumnReference, QualifiedName, parse_qualified_name

# A dbt build creates and drops such tables while other models are running.
_DBT_TEMPORARY_MARKERS = ("__dbt_tmp", "__dbt_backup")

_FIELD_ARGUMENTS = ("exclude", "include", "available_at")


class TableScope:
    """Collects the tables in scope into `schema`.

    They are the tables of the prediction query, plus those in `options.tables`. Without that option, they are all
    the tables in the target table's schema, and any that another option references.
    """

    def __init__(self, catalog: Catalog, options: SchemaOptions, query_table_names: list[QualifiedName]) -> None:
        """`query_table_names` are the tables that the prediction query references, with the target table first."""
        self.catalog = catalog
        self.options = options
        self.query_table_names = query_table_names
        self.schema = Schema()
        self.home = catalog.locate_table(query_table_names[0]) if query_table_names else None

        listed_names = [parse_qualified_name(text) for text in options.tables or ()]
        referenced_names = options.list_referenced_tables()
        self._require_descriptions([*query_table_names, *listed_names, *referenced_names])

        self.target_table = self._add_table(query_table_names[0]) if query_table_names else None
        for name in listed_names:
            self._add_table(name, is_optional="tables" in options.defaults)
        if options.tables is None:
            for name in referenced_names:
                self._add_table(name, is_optional=True)
            self._add_home_schema_tables()
        for name in query_table_names[1:]:
            self._add_query_table(name)

    def require_table(self, name: QualifiedName) -> None:
        """Raise DuckrtError unless the caller's session can read the table `name`."""
        if self.catalog.resolve_name(name, self.home) is None:
            raise self.catalog.build_missing_table_error(name, self.home)

    def resolve_reference(self, reference: ColumnReference, argument: str) -> tuple[Table, tuple[Column, ...]] | None:
        """Resolve an entry of the option `argument`.

        Returns None if its table exists but is out of scope, or if it is a session default that does not apply.
        """
        if resolved := self._resolve_fields(reference, argument):
            return resolved
        table = self.schema.find_table(reference.table[-1])
        if argument in self.options.defaults and not (table and all(map(table.find_column, reference.columns))):
            return None
        if table:
            return table, tuple(map(table.get_column, reference.columns))
        self.require_table(reference.table)
        return None

    def find_nested_column(self, name: QualifiedName) -> tuple[Table, Column, QualifiedName] | None:
        """Match `table.column.key...` for a column that may have fields. Return the table, column and keys."""
        for index in range(len(name) - 2):
            table = self.schema.find_table(name[index])
            column = table.find_column(name[index + 1]) if table else None
            if table and column and (is_nested_type(column.type) or column.type == "VARCHAR"):
                return table, column, name[index + 2 :]
        return None

    def _resolve_fields(self, reference: ColumnReference, argument: str) -> tuple[Table, tuple[Column, ...]] | None:
        """Resolve `table.column.field`. A name after the first may be a column, such as the date of `available_at`."""
        match = self.find_nested_column((*reference.table, *reference.columns[:1]))
        if match is None:
            return None
        table, column, keys = match
        if argument not in _FIELD_ARGUMENTS:
            raise DuckrtError(
                f"{argument} has a field of '{table.format_columns(column)}'. Make that field a column in a view."
            )
        columns = []
        for index, key in enumerate(reference.columns):
            name = ".".join((column.name, *keys[:-1], key))
            date = table.find_column(key) if index and argument == "available_at" else None
            columns.append(date or column.named_fields.setdefault(name.lower(), Column(name, "JSON", -1)))
        return table, tuple(columns)

    def _require_descriptions(self, names: list[QualifiedName]) -> None:
        """Request all the descriptions at once, since each request restarts planning."""
        sql_names = [sql_name for name in names for sql_name in self.catalog.list_candidate_names(name, self.home)]
        self.catalog.require_descriptions(sql_names)

    def _add_table(self, name: QualifiedName, is_optional: bool = False) -> Table | None:
        sql_name = self.catalog.resolve_name(name, self.home)
        existing_table = self.schema.find_table(name[-1])
        if existing_table and (len(name) == 1 or existing_table.sql_name == sql_name or is_optional):
            return existing_table
        if sql_name is None:
            if is_optional:
                return None
            raise self.catalog.build_missing_table_error(name, self.home)
        if existing_table:
            raise DuckrtError(f"Two tables are called '{name[-1]}'. Give one of them a view with another name.")
        path = self.catalog.paths.get(sql_name)
        table = self.catalog.build_table(sql_name, path[-1] if path else name[-1])
        self.schema.tables.append(table)
        return table

    def _add_home_schema_tables(self) -> None:
        catalog = self.catalog
        schema_path = self.home[:-1] if self.home else catalog.search_path[0]
        existing_names = {table.name.lower() for table in self.schema.tables}
        for sql_name in catalog.list_tables_in_schema(schema_path):
            path = catalog.paths[sql_name]
            name = path[-1]
            if name.lower() in existing_names or any(marker in name for marker in _DBT_TEMPORARY_MARKERS):
                continue
            # In the caller's session, the committed table may be shadowed by a TEMP table, or be unreadable.
            candidates = catalog.list_candidate_names((name,), path)
            described_names = [candidate for candidate in candidates if candidate in catalog.descriptions]
            readable_names = [candidate for candidate in described_names if catalog.descriptions[candidate].is_data]
            if readable_names:
                self.schema.tables.append(catalog.build_table(readable_names[0], name))
            elif sql_name not in described_names:
                self.schema.tables.append(catalog.build_table(sql_name, name))

    def _add_query_table(self, name: QualifiedName) -> None:
        if self.options.tables is not None and not self.schema.find_table(name[-1]):
            self.require_table(name)
            raise DuckrtError(f"The prediction query reads '{name[-1]}', which is not in `tables`. Add it there.")
        self._add_table(name)
