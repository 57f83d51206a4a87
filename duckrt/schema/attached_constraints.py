"""Reads the foreign keys of attached SQLite and PostgreSQL databases, which duckdb_constraints() omits."""

import json
import logging
from collections.abc import Callable
from typing import Any

import duckdb

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import quote_literal

logger = logging.getLogger("duckrt")

# Each query runs in the attached database, and returns these columns for each column of each foreign key.
_COLUMN_NAMES = "id, position, column_count, child_schema, child, child_column, parent_schema, parent, parent_column"
_FOREIGN_KEY_QUERIES = {
    # SQLite accepts a reference to columns that are not unique, so only references to a whole primary key count.
    "sqlite": """
        SELECT f.id, f.seq, max((SELECT count(*) FROM pragma_table_info(f."table") WHERE pk > 0),
                                (SELECT count(*) FROM pragma_foreign_key_list(t.name) WHERE id = f.id)) AS column_count,
               'main' AS child_schema, t.name AS child, f."from",
               'main' AS parent_schema, f."table", p.name AS parent_column
        FROM sqlite_master t, pragma_foreign_key_list(t.name) f, pragma_table_info(f."table") p
        WHERE t.type = 'table' AND p.pk > 0 AND coalesce(lower(p.name) = lower(f."to"), p.pk = f.seq + 1)""",
    "postgres": """
        SELECT k.oid::TEXT AS id, c.position::TEXT, cardinality(k.conkey)::TEXT AS column_count,
               child_schema.nspname::TEXT AS child_schema, child.relname::TEXT AS child,
               child_column.attname::TEXT AS child_column, parent_schema.nspname::TEXT AS parent_schema,
               parent.relname::TEXT AS parent, parent_column.attname::TEXT AS parent_column
        FROM pg_constraint k
        CROSS JOIN unnest(k.conkey, k.confkey) WITH ORDINALITY c(child_number, parent_number, position)
        JOIN pg_class child ON child.oid = k.conrelid
        JOIN pg_class parent ON parent.oid = k.confrelid
        JOIN pg_namespace child_schema ON child_schema.oid = child.relnamespace
        JOIN pg_namespace parent_schema ON parent_schema.oid = parent.relnamespace
        JOIN pg_attribute child_column ON (child_column.attrelid, child_column.attnum) = (child.oid, child_number)
        JOIN pg_attribute parent_column ON (parent_column.attrelid, parent_column.attnum) = (parent.oid, parent_number)
        WHERE k.contype = 'f' AND k.conparentid = 0""",
}


def read_attached_foreign_keys(
    database: str, database_type: str, run_query: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Return entries like the 'constraints' of CATALOG_SQL. If they cannot be read, the links are left to inference."""
    if database_type not in _FOREIGN_KEY_QUERIES:
        return []
    name = quote_literal(database)
    # The CTE reads the columns in order. In any other order, postgres_query returns the values of other columns.
    sql = f"""
        WITH key_columns({_COLUMN_NAMES}) AS MATERIALIZED (
            FROM {database_type}_query({name}, {quote_literal(_FOREIGN_KEY_QUERIES[database_type])}))
        SELECT to_json(coalesce(list(entry ORDER BY entry), []))::VARCHAR FROM (
            SELECT {{'path': [{name}, child_schema, child], 'type': 'FOREIGN KEY',
                     'columns': list(child_column ORDER BY position::INTEGER),
                     'parent_path': [{name}, parent_schema, parent],
                     'parent_columns': list(parent_column ORDER BY position::INTEGER)}} AS entry
            FROM key_columns GROUP BY id, column_count, child_schema, child, parent_schema, parent
            HAVING count(*) = column_count::INTEGER)"""
    try:
        return json.loads(run_query(sql))
    except (duckdb.Error, DuckrtError):
        logger.debug("Cannot read the foreign keys of database '%s'", database, exc_info=True)
        return []
