import duckdb

from duckrt.schema.catalog import read_declared_schema


def test_read_declared_schema_returns_constraints_of_current_schema():
    with duckdb.connect() as connection:
        connection.execute("""
            CREATE TABLE Customers (email VARCHAR UNIQUE, Id INTEGER PRIMARY KEY);
            CREATE TABLE orders (code VARCHAR UNIQUE, buyer INTEGER REFERENCES CUSTOMERS (ID), customer_id INTEGER);
            CREATE SCHEMA other;
            CREATE TABLE other.products (id INTEGER PRIMARY KEY)""")
        schema = read_declared_schema(connection)
    keys = [table.format_columns(*table.key_columns) for table in schema.tables]
    assert keys == ["Customers.Id", "orders.code"]
    assert [str(link) for link in schema.links] == ["orders.buyer -> Customers.Id"]
