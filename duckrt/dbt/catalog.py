"""A catalog in which a dbt project's data tests declare keys and links, and its `meta` availability."""

from dbt.adapters.factory import get_adapter_by_type

from duckrt.dbt.manifest import DbtColumns, read_constraints, read_descriptions, read_meta
from duckrt.schema.availability_options import declare_availability
from duckrt.schema.catalog import Catalog
from duckrt.schema.model import Column, Link, Provenance, Schema, Table


class ProjectCatalog(Catalog):
    def apply_constraints(self, schema: Schema) -> None:
        """Tests count as constraints, so a call's `keys` and `links` extend and override them."""
        super().apply_constraints(schema)
        # The manifest in memory is always current, unlike target/manifest.json.
        manifest = get_adapter_by_type("duckdb").get_macro_resolver()
        constraints = read_constraints(manifest)
        provenance = Provenance("declared", "a dbt test")
        tables_by_path = {
            tuple(map(str.lower, self.paths[table.sql_name])): table
            for table in schema.tables
            if table.sql_name in self.paths
        }

        def find_columns(reference: DbtColumns) -> tuple[Table, tuple[Column, ...]] | None:
            table = next(filter(None, map(tables_by_path.get, reference.table_paths)), None)
            if table is None or not all(map(table.find_column, reference.names)):
                return None
            return table, tuple(map(table.get_column, reference.names))

        for table, columns in filter(None, map(find_columns, constraints.key_candidates)):
            if not table.key_columns:
                table.key_columns = columns
                table.key_provenance = provenance
        for child_reference, parent_reference in constraints.links:
            child = find_columns(child_reference)
            parent = find_columns(parent_reference)
            if child is None or parent is None:
                continue
            _, child_columns = child
            if not any(link.columns == child_columns for link in schema.links):
                schema.links.append(Link(*child, *parent, provenance))
        for reference, description in read_descriptions(manifest):
            if found := find_columns(reference):
                table, columns = found
                (columns[0] if columns else table).comment = description
        for reference, date_name in read_meta(manifest, "available_at"):
            if found := find_columns(reference):
                _declare_meta_availability(*found, date_name)
        for reference, is_known in read_meta(manifest, "known_ahead"):
            if is_known is True and (found := find_columns(reference)):
                table, columns = found
                is_whole_table = not columns or table.known_ahead_columns == ()
                table.known_ahead_columns = () if is_whole_table else (*(table.known_ahead_columns or ()), *columns)


def _declare_meta_availability(table: Table, columns: tuple[Column, ...], date_name: object) -> None:
    date = table.find_column(date_name.strip('"')) if isinstance(date_name, str) else None
    if date:
        declare_availability(table, columns, date, Provenance("declared", "available_at in dbt meta"))
    else:
        owner_name = table.format_columns(*columns) if columns else table.name
        table.error_message = (
            f"The dbt meta of '{owner_name}' has available_at: {date_name!r}. "
            f"It must be the name of one date or time column of '{table.name}'."
        )
