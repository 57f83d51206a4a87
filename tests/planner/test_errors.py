"""An invalid call raises one short error that names the cause and the fix, and the connection still works."""

import subprocess
import sys

import duckdb
import pytest

import duckrt
from benchmarks.datasets.example_queries import SQL

CHURN = "'customers', 'count(orders.*) = 0'"
MONTH = "horizon := '30 days'"
EXPECTED_FRAGMENTS = {
    f"'custmers', 'count(orders.*)', {MONTH}": ["'custmers'", "'customers'"],
    f"'customers', 'count(ordrs.*)', {MONTH}": ["'ordrs'", "'orders'"],
    f"'customers', 'sum(orders.prise)', {MONTH}": ["'prise'", "'price'"],
    "'customers', 'plann'": ["'plann'", "'plan'"],
    "'customers', 'id'": ["customers.id", "key"],
    f"'customers', 'count(orders.*) = ', {MONTH}": ["The target"],
    f"'customers', 'count(*)', {MONTH}": ["count(orders.*)"],
    f"'customers', 'sum(orders.ordered_at)', {MONTH}": ["sum", "TIMESTAMP"],
    f"'customers', 'count(orders.*) + orders.qty', {MONTH}": ["orders.qty", "max(orders.qty)"],
    f"'customers', 'count(orders.*) > (SELECT 1)', {MONTH}": ["subquery", "view"],
    f"'customers', 'count(orders.*); DROP TABLE orders', {MONTH}": ["The target"],
    CHURN: ["horizon := '30 days'"],
    f"{CHURN}, horizon := 'a while'": ["'a while'", "days"],
    f"{CHURN}, horizon := '-3 days'": ["horizon"],
    f"{CHURN}, horizon := '5 years'": ["too long", "The longest that would do"],
    f"{CHURN}, 'yesterday-ish', {MONTH}": ["'yesterday-ish'", "2024-06-01"],
    f"{CHURN}, '1999-01-01', {MONTH}": ["no history", "later anchor"],
    f"{CHURN}, {MONTH}, head := 'non'": ["'non'", "'none'"],
    f"{CHURN}, {MONTH}, cells := 9000": ["9000", "8,192"],
    f"{CHURN}, {MONTH}, level := 0.9": ["level", "no effect"],
    f"{CHURN}, {MONTH}, known_at := 'signed_up_at'": ["known_at", "no effect"],
    f"{CHURN}, {MONTH}, links := ['orders.buyer -> customers.id']": ["'buyer'"],
    f"{CHURN}, {MONTH}, times := ['orders']": ["times", "'orders'"],
    f"{CHURN}, {MONTH}, exclude := ['nothing']": ["'nothing'"],
    f"{CHURN}, {MONTH}, among := 'count(orders.*)'": ["among", "true or false"],
    f"{CHURN}, {MONTH}, via := ['orders.product_id']": ["orders.product_id", "Remove it"],
    f"{CHURN}, 'plan', {MONTH}": ["customers.plan", "date or a time"],
    f"{CHURN}, {MONTH}, new_rows := 'products'": ["shaped like 'customers'", "lacks"],
    "'customers', 'plan', active := '30 days'": ["active", "no effect"],
    "'customers', 'plan', steps := 3": ["steps", "no effect"],
    "'customers', 'plan', kind := 'binary'": ["'basic'", "another kind"],
    "'orders.(product_id, qty)', 'price'": ["Use a forecast"],
    f"'customers', 'happens(customers.plan)', {MONTH}": ["DATE or TIMESTAMP column"],
    f"'customers', 'count(gifts.*)', {MONTH}": ["via := ['gifts.giver']", "via := ['gifts.taker']"],
}


@pytest.fixture(scope="module")
def shop():
    with duckdb.connect() as con:
        duckrt.register(con)
        con.execute((SQL / "shop.sql").read_text())
        con.execute("""
            CREATE TABLE gifts (giver INT REFERENCES customers (id), taker INT REFERENCES customers (id), day DATE);
            INSERT INTO gifts SELECT id, 601 - id, signed_up_at FROM customers""")
        yield con


@pytest.mark.parametrize("arguments", EXPECTED_FRAGMENTS)
def test_error_names_the_cause_and_the_fix(shop, arguments):
    with pytest.raises(duckdb.Error) as raised:
        shop.execute(f"FROM rt_predict({arguments})").fetchall()
    message = str(raised.value)
    assert all(fragment in message for fragment in EXPECTED_FRAGMENTS[arguments]), message
    assert "internal" not in message and "Traceback" not in message and len(message) < 600
    assert shop.execute("SELECT count(*) > 0 FROM orders").fetchall() == [(True,)]


@pytest.mark.slow
def test_only_text_needs_the_embedder_and_its_error_names_the_environment_variable(tmp_path, monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("DUCKRT_CACHE", str(tmp_path / "names"))
    script = f"""
import duckdb, duckrt
con = duckdb.connect(); duckrt.register(con); con.execute(open({str(SQL / "shop.sql")!r}).read())
con.execute("FROM rt_predict('products', 'price', rows := 'id = 1')").fetchall()  # has no free text
con.execute("CREATE TABLE reviews AS SELECT 'A dull book' AS body, NULL::BOOLEAN AS is_positive")
try: con.execute("FROM rt_predict('reviews', 'is_positive', head := 'none')").fetchall()
except duckdb.Error as error: print(error)"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "MiniLM" in output and "DUCKRT_EMBEDDER" in output
