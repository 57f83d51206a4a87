import duckdb
import pytest
import yaml

from duckrt.common.errors import DuckrtError
from duckrt.pretraining.sources import SourceDatabase, load_relbench_database, read_declared_source


@pytest.fixture
def connection():
    with duckdb.connect(config={"threads": 1}) as con:
        yield con


def test_source_database_round_trips_names_that_need_quotes(connection):
    connection.execute('''
        CREATE TABLE "x -> y" ("Unit Price" INT, id INT);
        CREATE TABLE "order" ("a.b" INT, "say ""hi""" INT, "2B" DATE);
    ''')
    source = SourceDatabase(
        "shop",
        keys=['"x -> y".("Unit Price", id)'],
        links=['"order".("a.b", "say ""hi""") -> "x -> y".("Unit Price", id)'],
        times=['"order"."2B"'],
    )
    schema = source.read_schema(connection)
    assert [column.name for column in schema.links[0].columns] == ["a.b", 'say "hi"']
    assert SourceDatabase.from_schema("shop", schema) == source


def test_load_relbench_database_reads_tables_and_manifest(connection, tmp_path):
    (tmp_path / "db").mkdir()
    duckdb.execute(f"COPY (SELECT 1 AS id) TO '{tmp_path}/db/users.parquet'")
    duckdb.execute(f"COPY (SELECT 1 AS who, current_date AS \"sent on\") TO '{tmp_path}/db/order.parquet'")
    tables = {"users": {"pkey": "id"}, "order": {"time_col": "sent on", "fkeys": {"who": "users"}}}
    (tmp_path / "manifest.yaml").write_text(yaml.safe_dump({"name": "shop", "tables": tables}))
    expected = SourceDatabase("shop", ["users.id"], ['"order".who -> users.id'], ['"order"."sent on"'])
    assert load_relbench_database(connection, tmp_path) == expected
    assert connection.execute('SELECT count(*) FROM "order"').fetchall() == [(1,)]
    with pytest.raises(DuckrtError, match="no manifest.yaml"):
        load_relbench_database(connection, tmp_path / "db")


def test_read_declared_source_finds_keys_links_and_unambiguous_times(connection):
    connection.execute("""
        CREATE TABLE Customers (shop INT, Id INT, born DATE, PRIMARY KEY (shop, Id));
        CREATE TABLE orders (id INT PRIMARY KEY, shop INT, buyer INT, placed TIMESTAMP,
                             FOREIGN KEY (shop, buyer) REFERENCES customers (shop, id));
        CREATE TABLE parcels (order_id INT REFERENCES orders, sent DATE, arrived DATE);
    """)
    source = read_declared_source(connection)
    assert source.keys == ["Customers.(shop, Id)", "orders.id"]
    assert source.links == ["orders.(shop, buyer) -> Customers.(shop, Id)", "parcels.order_id -> orders.id"]
    assert source.times == ["orders.placed"]
