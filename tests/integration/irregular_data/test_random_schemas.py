"""Random schemas with unusual names and types give a correct result or a duckrt error, and modify no table."""

import os
import random
import re
from typing import NamedTuple

import duckdb
import pytest

from duckrt.common.sql_text import join_with_commas, quote_identifier, quote_literal

pytestmark = pytest.mark.slow

# Set DUCKRT_SEEDS=200 for a longer search.
SEED_COUNT = int(os.environ.get("DUCKRT_SEEDS", 7))

KEYWORD_NAMES = ["order", "select"]
QUOTED_NAMES = ["Unit Price", "größe", 'a"b', "it's", "x'); DROP TABLE t; --"]
REFERENCE_SYNTAX_NAMES = ["a.b", "(c)", "d, e", "f -> g", "not h", " pad "]
ESCAPE_NAMES = ["名前", "%s", "{i}", "$1", "?", "back\\slash", "new\nline", "/*"]
RESULT_COLUMN_NAMES = ["prediction", "as_of", "label", "id"]
INTERNAL_NAMES = ["c0", "t0", "raw_0", "visible_at", "source_row", "r", "t", "rowid", "watched", "_rt_rows"]
NAMES = [
    *KEYWORD_NAMES,
    *QUOTED_NAMES,
    *REFERENCE_SYNTAX_NAMES,
    *ESCAPE_NAMES,
    *RESULT_COLUMN_NAMES,
    *INTERNAL_NAMES,
    "1",
    "*",
    "🙂",
]
TIME_TYPES = ["TIMESTAMP", "DATE", "TIMESTAMPTZ", "TIMESTAMP_S", "TIMESTAMP_NS", "VARCHAR"]

# Each expression computes a value from an integer n.
KEY_EXPRESSIONS = [
    "n",
    "n::UTINYINT",
    "'k' || n",
    "md5(n::VARCHAR)::UUID",
    "n::DOUBLE",
    "n::HUGEINT << 70",
    "n::DECIMAL(9, 2)",
]
TARGET_EXPRESSIONS = [
    "n % 2 = 0",
    "n",
    "n * 1e300",
    "n / 1e300",
    "n % 3 || ''''';--'",
    "(n % 2)::VARCHAR::ENUM('0', '1')",
    "DATE '2023-01-01' + n::INTEGER",
    "to_days(n::INTEGER)",
    "TIME '00:00' + to_minutes(n)",
    "n::HUGEINT << 100",
]
VALUE_EXPRESSIONS = [
    *TARGET_EXPRESSIONS,
    "NULL",
    "NULL::DOUBLE",
    "7",
    "''",
    "[n]",
    "{'a': n}",
    "n::VARCHAR::BLOB",
    "chr(0) || n % 4",
    "['nan', 'inf', '-inf', '1'][1 + n % 4]::DOUBLE",
    "['infinity', '0001-01-01', '2023-05-05'][1 + n % 3]::DATE",
    "9223372036854775807 - n",
    "(-9223372036854775807 + n) * (n % 2)",
    "n::VARCHAR::JSON",
    "TIMETZ '01:00:00+02'",
    "DATE '5000000-01-01' + n::INTEGER",
    "union_value(a := n)",
    "repeat('é', 5000 * (n % 2))",
    "n::BIGNUM",
]


class RandomTable(NamedTuple):
    name: str
    key_column: str
    key_expression: str
    time_column: str
    target_column: str
    link: str | None  # an entry of the `links` argument


def quote_reference(*parts):
    return quote_literal(quote_identifier(*parts))


def create_random_table(con, rng, name, earlier_tables):
    """Create a table with a key, a time column, a link to one of `earlier_tables`, a target and some other columns."""
    table_index = len(earlier_tables)
    key_column, time_column, link_column, target_column, *other_columns = rng.sample(NAMES, rng.randint(4, 8))
    key_expression = rng.choice(KEY_EXPRESSIONS)
    parent = rng.choice(earlier_tables or [None])
    hour_count = 8000 if parent else 2000
    timestamp_sql = f"(TIMESTAMP '2023-01-01' + to_hours((hash(i, {table_index}) % {hour_count})::INTEGER))"
    # For each column: an expression of n, and n as an expression of the row number i.
    definitions = {
        key_column: (key_expression, "i"),
        time_column: (f"{timestamp_sql}::{rng.choice(TIME_TYPES)}", "i"),
        target_column: (rng.choice(TARGET_EXPRESSIONS), "if(i % 10 = 0, NULL, hash(i, 'y') % 50)"),
    }
    link = None
    if parent:
        definitions[link_column] = (parent.key_expression, "nullif(hash(i, 'p') % 44, 0)")
        link = f"{quote_identifier(name, link_column)} -> {quote_identifier(parent.name, parent.key_column)}"
    for index, column in enumerate(other_columns):
        definitions[column] = (rng.choice(VALUE_EXPRESSIONS), f"hash(i, {index}) % 50")
    select_list = join_with_commas(
        f"(SELECT {value_sql} FROM (SELECT ({input_sql})::BIGINT AS n)) AS {quote_identifier(column)}"
        for column, (value_sql, input_sql) in definitions.items()
    )
    row_count = (40, 250)[table_index] if table_index < 2 else rng.choice([1, 250, 250])
    con.execute(f"CREATE TABLE {quote_identifier(name)} AS SELECT {select_list} FROM range({row_count}) AS _(i)")
    return RandomTable(name, key_column, key_expression, time_column, target_column, link)


def format_schema_arguments(tables):
    keys = join_with_commas(quote_reference(table.name, table.key_column) for table in tables)
    times = join_with_commas(quote_reference(table.name, table.time_column) for table in tables)
    links = join_with_commas(quote_literal(table.link) for table in tables if table.link)
    return f"keys := [{keys}], times := [{times}], links := [{links}]"


def compute_checksums(con):
    checksums = {}
    for (name,) in con.execute("SELECT table_name FROM duckdb_tables()").fetchall():
        sql = f"SELECT count(*), sum(hash(COLUMNS(*)::VARCHAR)) FROM {quote_identifier(name)}"
        checksums[name] = con.execute(sql).fetchall()
    return checksums


def check_random_query(con, rng):
    tables = []
    for name in rng.sample(NAMES, rng.randint(2, 4)):
        tables.append(create_random_table(con, rng, name, tables))
    expected_checksums = compute_checksums(con)

    entities, events = tables[:2]
    table = rng.choice([entities, entities, events])
    if table is entities and rng.random() < 0.7:
        column = quote_identifier(events.name, events.target_column)
        target = rng.choice(
            [f"count({quote_identifier(events.name)}.*) = 0", f"count({column})", f"count(DISTINCT {column})"]
        )
        query = f"{quote_literal(target)}, '2023-10-01', horizon := '30 days'"
        row_filter = "true"
    else:
        query = f"{quote_reference(table.target_column)}, '2024-01-01'"
        row_filter = f"{quote_identifier(table.target_column)} IS NULL"

    schema_arguments = format_schema_arguments(tables)
    con.execute(f"FROM rt_schema({rng.choice(['', schema_arguments])})").fetchall()
    call = f"rt_predict({quote_reference(table.name)}, {query}, {schema_arguments})"
    con.execute(f"CREATE TEMP TABLE predictions AS FROM {call}")

    predicted_keys = con.execute("SELECT #1::VARCHAR FROM predictions ORDER BY 1").fetchall()
    expected_keys = con.execute(
        f"SELECT {quote_identifier(table.key_column)}::VARCHAR FROM {quote_identifier(table.name)} "
        f"WHERE {row_filter} ORDER BY 1"
    ).fetchall()
    assert predicted_keys == expected_keys
    rows = con.execute("SELECT COLUMNS(*)::VARCHAR FROM predictions").fetchall()
    assert not {None, "nan", "-nan", "inf", "-inf"} & {value for row in rows for value in row}
    con.execute("DROP TABLE predictions")
    assert compute_checksums(con) == expected_checksums


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_predict_returns_finite_values_for_each_query_row_of_random_schema(con, seed):
    con.execute("SET threads = 1")
    try:
        check_random_query(con, random.Random(seed))
    except duckdb.Error as error:
        # A target that is too large is the only valid error for these databases.
        if not re.search(r"duckrt: .*1e\+30", str(error), re.DOTALL):
            raise
