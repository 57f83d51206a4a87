import re
from html.parser import HTMLParser

import duckdb
import pytest

import duckrt
from duckrt.cli import main
from duckrt.common.sql_text import quote_identifier, quote_literal

MARKUP = "<script>alert(1)</script><img src=x>\"'{{ 7 * 7 }}&amp;"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        assert not any("nan" in value.split() or "nan," in value for _, value in attributes if value)

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []


@pytest.fixture(scope="module")
def database(tmp_path_factory, shop_script):
    path = tmp_path_factory.mktemp("report") / "shop.duckdb"
    with duckdb.connect(path) as con:
        con.execute(shop_script)
    return path


def generate_report(tmp_path, *arguments):
    assert main(["report", *map(str, arguments), "-o", str(tmp_path / "page.html")]) == 0
    return ParsedPage(tmp_path / "page.html")


@pytest.mark.slow
def test_page_shows_the_scores_of_rt_evaluate(database, tmp_path):
    original_bytes = database.read_bytes()
    page = generate_report(tmp_path, database, "customers", "count(orders.*) = 0", "--horizon", "90 days", "--folds", 1)
    assert database.read_bytes() == original_bytes
    with duckdb.connect(database, read_only=True) as con:
        duckrt.register(con)
        scores = con.execute(
            "SELECT value FROM rt_evaluate('customers', 'count(orders.*) = 0', horizon := '90 days', folds := 1) "
            "WHERE method = 'duckrt'"
        ).fetchall()
    row = page.texts.index("duckrt")
    assert list(map(float, page.texts[row + 1 : row + 5])) == pytest.approx([value for (value,) in scores], abs=6e-4)
    assert {"Calibration", "Lift", "Main drivers", "→ customers.id"} <= set(page.texts)
    assert {"Choosing a threshold", "Highest risk", "duckrt did better than the best simple rule."} <= set(page.texts)
    assert page.texts.count("Which customers will have no orders in the next 90 days?") == 2
    assert page.tags.count("circle") >= 5
    assert not {"src", "href"} & page.attributes


@pytest.mark.parametrize(
    ("column", "metric"), [("list(orders.product_id)", "MAP"), ("min(orders.ordered_at)", "Coverage")]
)
@pytest.mark.slow
def test_page_shows_the_metrics_of_each_task_type(database, tmp_path, column, metric):
    fast_flags = ("--horizon", "180 days", "--folds", 1, "--head", "none", "--rows", "id < 60")
    assert metric in generate_report(tmp_path, database, "customers", column, *fast_flags).texts


@pytest.mark.slow
def test_page_escapes_names_and_values(tmp_path):
    """The table has no key and no NULL label, and its columns share names with the functions' own."""
    directory = tmp_path / "<b>data"
    directory.mkdir()
    name = MARKUP.replace("/", "")
    duckdb.execute(f"""
        COPY (
            SELECT CASE WHEN i % 2 = 0 THEN '<i>even' ELSE '<u>odd' END AS {quote_identifier(MARKUP)},
                i % 7 AS "value", i % 11 AS "actual", ['<p>a', '<p>b'][1 + i % 2] AS label
            FROM range(150) AS _(i)
        ) TO {quote_literal(str(directory / f"{name}.csv"))}""")
    page = generate_report(
        tmp_path, directory, quote_identifier(name), "label", "--folds", 1, "--title", f"</title>{MARKUP}"
    )
    assert page.texts.count(f"</title>{MARKUP}") == 2
    assert not {"script", "img", "i", "u"} & set(page.tags)
    assert {name, MARKUP, f"{name}.{MARKUP}", "duckrt report on <b>data"} <= set(page.texts)
    assert {"<i>even", "<u>odd"} & set(page.texts)


@pytest.mark.parametrize(
    ("column", "heading"), [("sum(sales.amount)", "Actual and forecast"), ("time_until(sales.*)", "Survival curves")]
)
@pytest.mark.slow
def test_charts_escape_keys_and_comments_and_have_no_exponents(tmp_path, column, heading):
    script = tmp_path / "sales.sql"
    script.write_text(f"""
        CREATE TABLE stores (code VARCHAR PRIMARY KEY);
        INSERT INTO stores SELECT {quote_literal(MARKUP)} || range FROM range(12);
        CREATE TABLE sales (code VARCHAR REFERENCES stores, sold_on DATE, amount DOUBLE);
        INSERT INTO sales SELECT {quote_literal(MARKUP)} || i, DATE '2024-01-01' + day::INTEGER, 1450670.0 * (i + 1)
        FROM range(12) AS _(i), range(140) AS days(day) WHERE hash(i * 1000 + day) % 30 <= i;
        COMMENT ON COLUMN sales.amount IS '<u>Revenue</u>'""")
    flags = ("--horizon", "7 days", "--steps", 2, "--folds", 1, "--head", "none")
    page = generate_report(tmp_path, script, "stores", column, *flags)
    assert heading in page.texts and any(f"store {MARKUP}" in text for text in page.texts)
    assert not {"script", "img", "u"} & set(page.tags)
    assert not [text for text in page.texts if re.search(r"\de[+-]\d", text)]


@pytest.mark.parametrize(
    ("as_of", "expected"),
    [("2023-12-01", "duckrt did worse than"), ("2030-01-01", "No prediction in “scores” has a known outcome")],
)
@pytest.mark.slow
def test_page_monitors_saved_predictions(tmp_path, shop_script, as_of, expected):
    script = tmp_path / "shop.sql"
    script.write_text(f"""{shop_script};
        CREATE SCHEMA saved;
        CREATE TABLE saved.scores AS SELECT id, TIMESTAMP '{as_of}' AS as_of, id % 2 AS probability FROM customers
        WHERE signed_up_at < '2023-12-01';
        SET search_path = 'main,saved'""")
    flags = ("--horizon", "90 days", "--folds", 1, "--head", "none", "--predictions", "scores")
    page = generate_report(tmp_path, script, "customers", "count(orders.*) = 0", *flags)
    assert page.texts[page.texts.index("How the saved predictions turned out") + 1].startswith(expected)


@pytest.mark.slow
def test_report_rejects_a_backtest_with_no_rankings(tmp_path, capsys):
    script = tmp_path / "notes.sql"
    script.write_text("CREATE TABLE notes AS SELECT i AS id, ['a'][:(i = 0)::INTEGER] AS tags FROM range(20) _(i)")
    assert main(["report", str(script), "notes", "tags", "-o", str(tmp_path / "page.html")]) == 1
    assert "No row of the backtest has a list" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.duckdb", "customers", "plan"], "There is no file or directory 'missing.duckdb'."),
        (["DATABASE", "custmers", "plan"], "Did you mean 'customers'?"),
        (["DATABASE", "customers", "plan", "-o", "DATABASE"], "is the database itself"),
        (["DATABASE", "customers", "plan", "-o", "missing/page.html"], "in a directory that exists"),
        ([__file__, "customers", "plan"], "not a valid DuckDB database"),
    ],
)
def test_report_prints_a_one_line_error_for_invalid_arguments(
    database, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *(str(database) if argument == "DATABASE" else argument for argument in arguments)]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())
