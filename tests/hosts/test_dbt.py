"""Real `dbt build` runs of the example project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from tests.support.small_shop import SMALL_SHOP_SQL

pytestmark = pytest.mark.slow

SQL_DIRECTORY = Path(__file__).parents[2] / "sql"

# Another project inside the example: tables in an attached database, known only by their sources' tests.
SOURCES = """
sources:
  - name: small
    database: small
    schema: main
    tables:
      - name: customers
        columns: [{name: id, data_tests: [unique]}]
      - name: orders
        columns:
          - {name: amount, data_tests: [{unique: {config: {where: "false"}}}]}
          - name: ordered_at
            data_tests: [not_null, {unique: {config: {error_if: ">100000", warn_if: ">100000"}}}]
          - {name: id, data_tests: [unique]}
          - name: customer_id
            data_tests: [{relationships: {arguments: {to: "source('small', 'customers')", field: id}}}]
"""
MODELS = {
    "small_scores": """select id, probability from rt_predict(
        '{{ source("small", "customers") }}', 'count(orders.*) = 0', '2024-05-01', horizon := '10 days',
        tables := ['{{ source("small", "orders") }}'], infer := false,
        times := ['customers.signed_up_at', 'orders.ordered_at'])""",
    "structure": """from rt_schema(infer := false, links := ['orders.qty -> customers.customer_id'],
        tables := ['{{ ref("customers") }}', '{{ ref("orders") }}', '{{ source("shop", "products") }}'])""",
    "no_query_rows": """from rt_predict('{{ source("small", "customers") }}', 'age')""",
    "misspelled": """from rt_predict('{{ ref("customers") }}', 'plam')""",
}


def run_dbt_build(project, *arguments):
    command = [sys.executable, "-c", "from dbt.cli.main import cli; cli()", "build", "--no-use-colors", *arguments]
    environment = {**os.environ, "DO_NOT_TRACK": "1"}
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture
def project(tmp_path):
    project = shutil.copytree(
        SQL_DIRECTORY / "dbt", tmp_path / "dbt", ignore=shutil.ignore_patterns("target", "*.duckdb")
    )
    with duckdb.connect(project / "shop.duckdb") as con:
        con.execute((SQL_DIRECTORY / "shop.sql").read_text())
        con.execute("CREATE TABLE late AS FROM orders WHERE ordered_at > '2024-06-01'")
        con.execute("DELETE FROM orders WHERE ordered_at > '2024-06-01'")
    with duckdb.connect(project / "small.duckdb") as con:
        con.execute(SMALL_SHOP_SQL)
    with (project / "profiles.yml").open("a") as profile:
        profile.write("      attach: [{path: small.duckdb}]\n")
    (project / "models" / "small.yml").write_text(SOURCES)
    for name, sql in MODELS.items():
        (project / "models" / "marts" / f"{name}.sql").write_text(sql)
    return project


def check_empty_build(project):
    """The models in MODELS use ref() with no `.render()`, which also works under --empty."""
    build = run_dbt_build(project, "--empty", "--exclude", "misspelled", "resource_type:test")
    assert build.returncode == 0, build.stdout
    with duckdb.connect(project / "shop.duckdb") as con:
        assert con.sql("FROM analytics.churn_scores").columns == ["customer_id", "as_of", "probability"]
        assert con.sql("FROM analytics.churn_model").fetchall() == []


def check_sampled_and_deferred_build(project):
    shutil.copytree(project / "target", project / "state")
    with (project / "dbt_project.yml").open("a") as project_file:
        project_file.write("      orders: {+event_time: ordered_at}\n")
    profile = project / "profiles.yml"
    profile.write_text(profile.read_text().replace("schema: analytics", "schema: development"))
    (project / "models" / "marts" / "deferred.sql").write_text("""
        from rt_schema(infer := false, tables := ['{{ ref("customers").render() }}', '{{ ref("orders").render() }}'])
        union all from rt_schema(infer := false, tables := ['{{ source("small", "orders").render() }}'])""")
    build = run_dbt_build(project, "--sample", "3 days", "--defer", "--state", "state", "--select", "deferred")
    assert build.returncode == 0, build.stdout
    with duckdb.connect(project / "shop.duckdb") as con:
        declared = con.sql("SELECT column_name FROM development.deferred WHERE note = 'a dbt test' ORDER BY ALL")
        assert declared.fetchall() == [("buyer",), ("customer_id",), ("id",), ("order_id",)]


def test_example_project_builds_empty_then_incrementally_then_deferred(project, expected_scores):
    check_empty_build(project)
    first_build = run_dbt_build(project, "--vars", "{day: 2024-06-01}", "--exclude", "misspelled")
    assert first_build.returncode == 0, first_build.stdout
    assert "Concurrency: 4 threads" in first_build.stdout
    assert "duckrt adapter: " in (project / "logs" / "dbt.log").read_text()
    with duckdb.connect(project / "shop.duckdb") as con:
        con.execute("USE analytics")
        assert con.sql("FROM small_scores ORDER BY id").fetchall() == expected_scores
        links = con.sql("SELECT column_name, target, source FROM structure WHERE role = 'link'").fetchall()
        assert set(links) == {
            ("buyer", "customers.customer_id", "declared"),
            ("item", "products.id", "declared"),
            ("qty", "customers.customer_id", "given"),
        }
        model = con.sql("FROM churn_model ORDER BY ALL").fetchall()
        june_rows = con.sql("FROM daily_spend ORDER BY ALL").fetchall()
        con.execute("INSERT INTO main.orders FROM main.late")

    second_build = run_dbt_build(project, "--vars", "{day: 2024-07-01}")
    assert "ERROR=1 " in second_build.stdout, second_build.stdout
    assert "Did you mean 'plan'?" in second_build.stdout
    assert "Traceback" not in second_build.stdout + second_build.stderr
    with duckdb.connect(project / "shop.duckdb") as con:
        con.execute("USE analytics")
        assert con.sql("FROM churn_model ORDER BY ALL").fetchall() == model
        assert con.sql("FROM daily_spend WHERE as_of = '2024-06-01' ORDER BY ALL").fetchall() == june_rows
        assert con.sql("SELECT count(*) FROM daily_spend WHERE as_of = '2024-07-01'").fetchall() == [(600,)]
        latest = con.sql("SELECT max(ordered_at), 600 FROM main.late").fetchall()
        assert con.sql("SELECT as_of, count(*) FROM churn_scores GROUP BY ALL").fetchall() == latest
    check_sampled_and_deferred_build(project)
