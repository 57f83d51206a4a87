import dataclasses

import duckdb
import pytest

import duckrt
from duckrt.common.errors import DuckrtError
from duckrt.hosts.connection import register_functions
from duckrt.planner.registry import FUNCTIONS, FunctionSpec, build_macro_sql
from duckrt.planner.result_columns import build_text_columns


def test_plan_call_returns_a_frozen_plan_and_the_evaluated_arguments(small_shop):
    service = register_functions(small_shop)
    planned = service.plan_call("FROM rt_predict('customers', 'a' || 'ge', seed := 1 + 2)", small_shop)
    assert planned.arguments == {"table": "customers", "column": "age", "seed": 3}
    assert planned.plan.query.target_name == "age"
    with pytest.raises(dataclasses.FrozenInstanceError):
        planned.plan.cache_key = ""


def test_plan_call_ignores_calls_inside_the_views_that_it_reads(small_shop):
    small_shop.execute("""
        CREATE TEMP VIEW ages AS SELECT id, prediction FROM rt_predict('customers', 'age', tables := ['orders'])""")
    planned = register_functions(small_shop).plan_call("FROM rt_explain('ages', 'prediction')", small_shop)
    assert planned.plan.query.target_table.name == "ages"


def test_plan_call_rejects_sql_with_no_call(con):
    with pytest.raises(DuckrtError, match="calls no duckrt function"):
        register_functions(con).plan_call("SELECT 1", con)


@pytest.mark.slow
def test_extra_function_is_registered_on_one_database_only(con):
    function = FunctionSpec("_rt_test", lambda execution: [{"text": ["ok"]}], (), build_text_columns("text"))
    register_functions(con, extra_functions=[function])
    assert con.execute("FROM _rt_test()").fetchall() == [("ok",)]
    assert function.name not in FUNCTIONS
    with duckdb.connect() as other, pytest.raises(duckdb.Error, match="_rt_test"):
        duckrt.register(other)
        other.execute(f"{build_macro_sql(function)} FROM _rt_test()")
