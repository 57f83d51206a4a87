"""Nested schemas, search paths, inherited keys and time types, through SQL."""

import duckdb
import pytest

from duckrt.hosts.connection import register_functions
from duckrt.schema.types import build_from_wire_sql, build_to_wire_sql


def plan_tables(con, table_name):
    plan = register_functions(con).plan_call(f"FROM rt_labels('{table_name}', 'size')", con).plan
    return {table.sql_name.replace('"', "") for table in plan.schema.tables}


@pytest.mark.parametrize(
    ("setup", "table_name", "schema_path"),
    [
        ("", "a.b.shops", "memory.a.b"),
        ("", "B.SHOPS", "memory.b"),
        ("", "memory.a.b.c.shops", "memory.a.b.c"),
        ("USE memory.a.b", "shops", "memory.a.b"),
        ("USE memory.a.b", "memory.shops", "memory.a.b"),
        ('USE "x,y"', "shops", "memory.x,y"),
        ("SET search_path = 'memory.main,other.k,b'", "shops", "other.k"),
        ("SET search_path = 'memory.main,other.k'", "k.shops", "other.k"),
        ("SET search_path = 'memory.main,other.k'", "other.shops", "other.k"),
        ("", "other.shops", "other.main"),
    ],
)
def test_name_resolves_as_in_sql_and_reads_that_schema(con, setup, table_name, schema_path):
    con.execute("ATTACH ':memory:' AS other; CREATE SCHEMA a")
    for schema in ("a.b", "a.b.c", "b", '"x,y"', "other.k", "other.main"):
        con.execute(f"""
            CREATE SCHEMA IF NOT EXISTS {schema};
            CREATE TABLE {schema}.shops (code INTEGER PRIMARY KEY, size INTEGER);
            CREATE TABLE {schema}.sales (seller INTEGER REFERENCES {schema}.shops (code))""")
    con.execute(f"{setup}; FROM {table_name}")
    assert plan_tables(con, table_name) == {f"{schema_path}.shops", f"{schema_path}.sales"}


@pytest.mark.parametrize(
    ("definition", "expected_key"),
    [
        ("VIEW t AS SELECT code AS renamed, size FROM shops WHERE size > 0", ["renamed"]),
        ("VIEW t AS FROM stock", ["shop", "item"]),
        ("VIEW t AS SELECT shop, size FROM stock", []),
        ("VIEW t AS SELECT code, shops.size FROM shops, range(2)", []),
        ("TEMP VIEW t AS SELECT code, size, unnest([1, 2]) AS n FROM shops", []),
        ("TEMP TABLE t (code INTEGER PRIMARY KEY, size INTEGER)", ["code"]),
    ],
)
def test_view_inherits_only_a_key_that_stays_unique(con, definition, expected_key):
    con.execute(f"""
        CREATE TABLE shops (code INTEGER PRIMARY KEY, size INTEGER);
        CREATE TABLE stock (shop INTEGER, item INTEGER, size INTEGER, PRIMARY KEY (shop, item));
        CREATE {definition}""")
    plan = register_functions(con).plan_call("FROM rt_labels('t', 'size', infer := false)", con).plan
    assert [column.name for column in plan.query.target_table.key_columns] == expected_key


def test_unreadable_prediction_view_reports_the_inner_error(con):
    con.execute("""
        CREATE TABLE shops AS SELECT 1 AS id, 2 AS size;
        CREATE TEMP VIEW sizes AS FROM rt_labels('shops', 'size');
        DROP TABLE shops""")
    with pytest.raises(duckdb.Error, match="'sizes' cannot be read: There is no table 'shops'"):
        con.execute("FROM rt_predict('sizes', 'label')")


@pytest.mark.parametrize(
    "sql_type",
    [
        "TIMESTAMP",
        "TIMESTAMP_S",
        "TIMESTAMP_MS",
        "TIMESTAMP_NS",
        "TIMESTAMP WITH TIME ZONE",
        "TIMESTAMPTZ_NS",
        "TIME_NS",
    ],
)
def test_time_type_survives_the_transfer(con, sql_type):
    value = f"'{'' if sql_type == 'TIME_NS' else '2024-03-01 '}01:02:03.004'::{sql_type}"
    restored = build_from_wire_sql(build_to_wire_sql(value, sql_type), sql_type)
    assert con.execute(f"SET TimeZone = 'Asia/Tokyo'; SELECT {restored} = {value}").fetchall() == [(True,)]


def test_plan_has_the_comments_of_tables_views_and_columns(con):
    con.execute("""
        CREATE TABLE shops (id INTEGER PRIMARY KEY, size INTEGER);
        CREATE VIEW visits AS SELECT id AS shop_id, size AS minutes FROM shops;
        COMMENT ON TABLE shops IS 'Stores'; COMMENT ON COLUMN shops.size IS 'Floor area';
        COMMENT ON VIEW visits IS 'Entries'""")
    schema = register_functions(con).plan_call("FROM rt_labels('shops', 'size')", con).plan.schema
    assert {table.comment for table in schema.tables} == {"Stores", "Entries"}
    assert [column.comment for column in schema.get_table("shops").columns] == ["", "Floor area"]
