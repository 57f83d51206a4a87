"""History cells through SQL, on monthly sales of products whose categories peak in different months."""

import duckdb
import pytest

import duckrt
from duckrt.model.checkpoints import save_model
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.trainer import initialize_model

pytestmark = pytest.mark.slow

DATABASE = """
CREATE TABLE products (id INTEGER PRIMARY KEY, category VARCHAR);
INSERT INTO products SELECT i, 'category ' || i % 3 FROM range(60) AS _(i);
CREATE TABLE history AS
SELECT id AS product_id, (DATE '2020-01-15' + to_months(m::INTEGER))::DATE AS sold_on, round(
    (10 + 3 * id) * (1 + 0.6 * cos(2 * pi() * (m / 12 + id % 3 / 3))) * (0.9 + hash(id, m) % 100 / 500)
)::INTEGER AS quantity
FROM products, range(24) AS _(m);
CREATE TABLE sales (product_id INTEGER REFERENCES products (id), sold_on DATE, quantity INTEGER);
INSERT INTO sales FROM history;
"""
FORECAST = "'products', 'sum(sales.quantity)', '2021-07-01', horizon := '1 month', tables := ['sales']"
LABEL_TABLE = "'sales', 'quantity', '2021-07-01', horizon := '1 day', tables := ['products']"


@pytest.fixture(scope="module")
def con():
    with duckdb.connect(config={"threads": 1}) as connection:
        duckrt.register(connection)
        connection.execute(DATABASE)
        yield connection


@pytest.mark.parametrize(
    "call",
    [f"{FORECAST}, rows := 'id = 7'", f"{LABEL_TABLE}, rows := 'product_id = 7 AND sold_on = ''2021-07-15'''"],
    ids=["forecast", "label table"],
)
def test_context_lists_the_windows_before_the_anchor(con, call):
    cells = dict(con.sql(f"SELECT source_column, value FROM rt_context({call})").fetchall())
    ((quantities,),) = con.execute(
        "SELECT list(quantity::VARCHAR ORDER BY sold_on DESC) FROM history "
        "WHERE product_id = 7 AND sold_on < '2021-07-01'"
    ).fetchall()
    assert cells["history: last 5 windows"] == ", ".join(quantities[:5])
    assert cells["history: same window in the previous year"] == quantities[11]


def test_shipped_weights_beat_untrained_ones_on_a_short_seasonal_history(con, tmp_path):
    save_model(initialize_model(TrainingConfig()), tmp_path)

    def compute_error(model):
        return con.execute(
            f"SELECT avg(abs(median - quantity)) FROM rt_predict({FORECAST}, steps := 3, head := 'none', model := ?) "
            "JOIN history ON product_id = id AND sold_on BETWEEN window_start AND window_end",
            [model],
        ).fetchall()[0][0]

    assert compute_error("base") < 0.85 * compute_error(str(tmp_path))
