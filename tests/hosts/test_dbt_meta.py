"""`available_at` in the `meta` of a real dbt project."""

import duckdb
import pytest

from tests.hosts.test_dbt import run_dbt_build

pytestmark = pytest.mark.slow

FILES = {
    "dbt_project.yml": "{name: sales, profile: sales}",
    "profiles.yml": """sales:
  target: dev
  outputs: {dev: {type: duckdb, path: sales.duckdb, plugins: [{module: duckrt.dbt}]}}""",
    "models/deals.sql": "select 1 as id, date '2024-01-01' as created_on, date '2024-02-01' as closed_on, 5 as amount",
    "models/calls.sql": "select 1 as id, date '2024-01-01' as called_on, date '2024-01-09' as stamp",
    "models/schema.yml": """models:
  - {name: deals, columns: [{name: Amount, config: {meta: {available_at: closed_on}}}]}
  - {name: calls, config: {meta: {available_at: stamp}}}""",
    "models/structure.sql": """{{ config(materialized="table") }}
        from rt_schema(tables := ['{{ ref("deals") }}', '{{ ref("calls") }}'])""",
}


def test_meta_declares_availability_of_a_column_and_of_a_model(tmp_path):
    (tmp_path / "models").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    build = run_dbt_build(tmp_path, "--select", "+structure")
    assert build.returncode == 0, build.stdout
    with duckdb.connect(tmp_path / "sales.duckdb") as con:
        rows = con.sql("SELECT column_name, available_at FROM structure WHERE column_name IN ('amount', 'called_on')")
        assert sorted(rows.fetchall()) == [("amount", "closed_on"), ("called_on", "stamp")]
