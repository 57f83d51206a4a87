import pytest

SHOP_SQL = """
SET threads = 1;
CREATE TABLE customers AS
SELECT id, TIMESTAMP '2023-01-01' + to_days(id::INTEGER) AS signed_up_at, ['basic', 'premium'][1 + id % 2] AS plan
FROM range(1, 31) AS _(id);
CREATE TABLE products AS SELECT id, 'Item ' || id AS name, id * 2.5::DOUBLE AS price FROM range(1, 9) AS _(id);
CREATE TABLE orders AS
SELECT id, (1 + hash(id) % 30)::INTEGER AS customer_id, 1 + id % 8 AS product_id,
       TIMESTAMP '2023-03-01' + to_hours(id * 29) AS ordered_at, 1 + id % 5 AS quantity,
       (hash(id, 1) % 400000 / 100)::DOUBLE AS amount
FROM range(1, 301) AS _(id);
"""


class SchemaClient:
    """Calls the SQL functions that show the inferred schema."""

    def __init__(self, connection):
        self.connection = connection
        self.execute = connection.execute

    def fetch_rows(self, sql):
        return self.execute(sql).fetchall()

    def find_columns(self, role, arguments=""):
        """Return `table.column`, or `table.column -> parent.key`, for each column that has `role`."""
        rows = self.fetch_rows(f"FROM rt_schema({arguments}) WHERE role = '{role}'")
        return {f"{table}.{column}{f' -> {target}' if target else ''}" for table, column, _, target, *_ in rows}

    def fetch_notes(self):
        return {f"{table}.{column}": note for table, column, *_, note, _ in self.fetch_rows("FROM rt_schema()")}

    def fetch_context(self, extra_arguments="", table="customers", target="count(orders.*) = 0"):
        arguments = f"'{table}', '{target}', '2024-01-01', horizon := '30 days'"
        if extra_arguments:
            arguments += f", {extra_arguments}"
        return self.fetch_rows(f"FROM rt_context({arguments}) ORDER BY ALL")

    def fetch_notices(self):
        return " ".join(text for (text,) in self.fetch_rows("FROM rt_notices()"))


@pytest.fixture
def empty_db(con):
    con.execute("SET threads = 1")
    return SchemaClient(con)


@pytest.fixture
def shop_db(con):
    """A small shop database with no constraints."""
    con.execute(SHOP_SQL)
    return SchemaClient(con)
