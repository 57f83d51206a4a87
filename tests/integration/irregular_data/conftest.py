import math

import duckdb
import pytest

SHOP_SQL = """
SET threads = 1;
CREATE TABLE customers AS
SELECT id, TIMESTAMP '2023-09-01' + to_days(id::INTEGER) AS signed_up_at, ['basic', 'premium'][1 + id % 2] AS plan
FROM range(1, 61) AS _(id);
CREATE TABLE products AS SELECT id, 'Item ' || id AS name, id * 2.5::DOUBLE AS price FROM range(1, 9) AS _(id);
CREATE TABLE orders AS
SELECT id, 1 + floor((hash(id) % 1000 / 1000) ** 2 * 60)::BIGINT AS customer_id,
       1 + (hash(id, 2) % 8)::BIGINT AS product_id, TIMESTAMP '2023-11-01' + to_hours(id * 11) AS ordered_at,
       (hash(id, 1) % 400000 / 100)::DOUBLE AS amount
FROM range(1, 521) AS _(id);
"""
CHURN_QUERY = "'customers', 'count(orders.*) = 0', '2024-06-01', horizon := '30 days'"


class PredictionClient:
    """Calls duckrt's SQL functions. `query` and `extra_arguments` are the text of their arguments."""

    def __init__(self, connection):
        self.execute = connection.execute

    def fetch_rows(self, sql):
        return self.execute(sql).fetchall()

    def call_function(self, function_name, query=CHURN_QUERY, extra_arguments=""):
        """Return the result rows as dictionaries, after checking that all their floats are finite."""
        arguments = f"{query}, {extra_arguments}" if extra_arguments else query
        result = self.execute(f"FROM {function_name}({arguments})")
        column_names = [column[0] for column in result.description]
        rows = [dict(zip(column_names, row, strict=True)) for row in result.fetchall()]
        assert all(math.isfinite(value) for row in rows for value in row.values() if isinstance(value, float))
        return rows

    def predict(self, query=CHURN_QUERY, extra_arguments=""):
        return self.call_function("rt_predict", query, extra_arguments)

    def predict_by_key(self, query=CHURN_QUERY, extra_arguments="", column="probability"):
        """Return `column` of the predictions, by the value of the first result column."""
        return {next(iter(row.values())): row[column] for row in self.predict(query, extra_arguments)}

    def fetch_context(self, query=CHURN_QUERY, extra_arguments=""):
        return self.call_function("rt_context", query, extra_arguments)

    def capture_error(self, query=CHURN_QUERY, extra_arguments=""):
        """Return the message of the user error that rt_predict must raise."""
        with pytest.raises(duckdb.Error, match="duckrt: ") as error_info:
            self.predict(query, extra_arguments)
        assert "internal error" not in str(error_info.value)
        return str(error_info.value)

    def fetch_notices(self):
        return " ".join(text for (text,) in self.fetch_rows("FROM rt_notices()"))


@pytest.fixture
def shop_db(con):
    """A small shop database with no constraints, and orders up to 2024-06-26."""
    con.execute(SHOP_SQL)
    return PredictionClient(con)


@pytest.fixture
def empty_db(con):
    con.execute("SET threads = 1")
    return PredictionClient(con)
