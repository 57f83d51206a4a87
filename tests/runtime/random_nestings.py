"""Runs seeded random nestings of views, macros, CTEs and subqueries around calls. A crash kills this process."""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import duckdb

import duckrt

ROW_COUNT = 6
TABLES_SQL = f"""
CREATE TABLE shops AS SELECT i AS id, i % 2 AS size FROM range({ROW_COUNT}) _(i);
CREATE TABLE sales AS SELECT i AS id, i % {ROW_COUNT} AS shop_id FROM range(20) _(i);
CREATE VIEW looped AS FROM shops"""
# Each of these takes a query with the columns (id, size), and returns the same rows.
INLINE_WRAPPERS = (
    "FROM ({query})",
    "WITH inner_rows AS ({query}) FROM inner_rows",
    "WITH inner_rows AS MATERIALIZED ({query}) FROM inner_rows WHERE id IN (SELECT id FROM inner_rows)",
    "WITH inner_rows AS ({query}) SELECT a.* FROM inner_rows a JOIN inner_rows b USING (id)",
    "FROM shops WHERE id IN (SELECT id FROM ({query}))",
)
CORRELATED_WRAPPERS = (
    "WITH copied AS NOT MATERIALIZED ({query}) SELECT a.* FROM copied a JOIN copied b USING (id)",
    "FROM shops s WHERE EXISTS (FROM ({query}) p WHERE p.id = s.id)",
    "SELECT p.* FROM shops s, LATERAL (FROM ({query}) q WHERE q.id = s.id) p",
    "SELECT id, (SELECT size FROM ({query}) p WHERE p.id = s.id) AS size FROM shops s",
)
# The definition and its use. A view with `shop_id` links to `shops`, so calls on that table consider it as an input.
NAMED_WRAPPERS = (
    ("CREATE VIEW {name} AS SELECT id AS shop_id, size FROM ({query})", "SELECT shop_id AS id, size FROM {name}"),
    ("CREATE TEMP VIEW {name} AS {query}", "FROM {name}"),
    ("CREATE VIEW {name} AS {query}", "FROM query_table('{name}')"),
    ("CREATE VIEW {name} AS {query}", "FROM query('FROM ' || '{name}')"),
    ("CREATE MACRO {name}() AS TABLE {query}", "FROM {name}()"),
    ("CREATE TEMP MACRO {name}() AS TABLE {query}", "FROM {name}()"),
    ("CREATE MACRO {name}() AS (SELECT list(id) FROM ({query}))", "FROM shops WHERE list_contains({name}(), id)"),
    ("CREATE VIEW {name} AS {query}", "FROM shops WHERE EXISTS (FROM rt_schema(tables := ['{name}'], infer := false))"),
)
# Macros with the names of built-in functions, which a search of a view's text cannot identify.
BUILTIN_NAMES = ("summary", "checkpoint", "sniff_csv")


def run_nesting(seed: int) -> str:
    """Return the outcome, after checking that a result is correct and that an error has a cause."""
    generator = random.Random(seed)
    has_cycle = generator.random() < 0.3
    schema_call_count = 0
    is_correlated = False
    query = f"SELECT id, label AS size FROM rt_labels('{'looped' if has_cycle else 'shops'}', 'size')"
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(TABLES_SQL)
        try:
            for level in range(3):
                draw = generator.random()
                if draw < 0.1:
                    is_correlated = True
                    query = generator.choice(CORRELATED_WRAPPERS).format(query=query)
                elif draw < 0.4:
                    query = generator.choice(INLINE_WRAPPERS).format(query=query)
                else:
                    definition, use = generator.choice(NAMED_WRAPPERS)
                    name = BUILTIN_NAMES[level] if "AS TABLE" in definition else f"level_{level}"
                    con.execute(definition.format(name=name, query=query))
                    query = use.format(name=name)
                    schema_call_count += "rt_schema" in use
            if has_cycle:
                con.execute(f"CREATE OR REPLACE VIEW looped AS {query}")
            rows = con.execute(f"FROM ({query}) ORDER BY id").fetchall()
        except duckdb.Error as error:
            is_recursive = has_cycle or schema_call_count > 1
            cause = "recursive" if "is recursive" in str(error) else "correlated"
            assert cause in str(error) and (is_recursive if cause == "recursive" else is_correlated), (query, error)
            return cause
        finally:
            assert con.execute("SELECT count(*) FROM rt_labels('shops', 'size')").fetchall() == [(ROW_COUNT,)]
            assert not list(Path(tempfile.gettempdir()).glob("duckrt-*")), query
    assert rows == [(index, index % 2) for index in range(ROW_COUNT)], query
    return "result"


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(int(sys.argv[1])):
        print(f"seed {seed}", file=sys.stderr, flush=True)
        outcomes[run_nesting(seed)] += 1
    print(dict(outcomes))
