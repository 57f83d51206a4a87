"""Calls on a generated shop, each with one dimension `n` that can grow while the others stay fixed."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.datasets.shop_variants import ANCHOR, CHURN, SHOP_VARIANTS, build_shop_sql

FIXED_CUSTOMERS = 200


@dataclass(frozen=True)
class GrowthCase:
    base_size: int
    build_setup_sql: Callable[[int], str]
    build_call_sql: Callable[[int], str]


def _grow_rows(call: str, change: str = "") -> GrowthCase:
    """`n` counts the customers. One of them has half of the orders."""
    return GrowthCase(
        FIXED_CUSTOMERS, lambda n: f"{build_shop_sql(n)} {SHOP_VARIANTS['hub'].change}; {change}", lambda n: call
    )


def _grow_schema(base_size: int, build_change_sql: Callable[[int], str], call: str) -> GrowthCase:
    return GrowthCase(base_size, lambda n: build_shop_sql(FIXED_CUSTOMERS) + build_change_sql(n), lambda n: call)


def _grow_call(base_size: int, build_call_sql: Callable[[int], str]) -> GrowthCase:
    return GrowthCase(base_size, lambda n: build_shop_sql(FIXED_CUSTOMERS), build_call_sql)


def _add_columns(table: str, *columns: str) -> str:
    return f"CREATE OR REPLACE TABLE {table} AS SELECT *, {', '.join(columns)} FROM {table};"


def _repeat_columns(table: str, column: str) -> Callable[[int], str]:
    return lambda n: _add_columns(table, *(column.format(i=i) for i in range(n)))


def _repeat_tables(select: str) -> Callable[[int], str]:
    return lambda n: "".join(f"CREATE TABLE t{i + 1} AS {select.format(i=i)};" for i in range(n))


def _build_forecast(target: str, arguments: str = "", horizon: str = "30 days") -> str:
    return f"'customers', '{target}', '{ANCHOR}', horizon := '{horizon}'{arguments}"


def _build_sibling_labels(target: str, arguments: str) -> str:
    return f"rt_labels('orders', '{target}', via := ['orders.customer_id'], horizon := '30 days', {arguments})"


_ROW_ANCHOR = "anchor := 'ordered_at'"
_SHARED_ANCHOR = f"anchor := '{ANCHOR}'"
_LATEST_ROWS = "rows := 'ordered_at::DATE BETWEEN ''2023-12-01'' AND ''2023-12-10'''"
_AMONG = ", among := 'sum(orders.amount) > 99'"
_KIND = _add_columns("orders", "'kind ' || product_id % 8 AS kind")
_LATE_ROWS = _add_columns("orders", "ordered_at + to_hours((hash(id) % 200)::INTEGER) AS loaded_at")
_LATE_CELLS = _add_columns(
    "orders",
    f"CASE WHEN ordered_at + to_days(id % 40) < '{ANCHOR}' THEN ordered_at + to_days(id % 40) END AS shipped_at",
    "CASE WHEN shipped_at IS NOT NULL THEN hash(id) % 50 / 2 END AS fee",
)
_VERSIONS = """CREATE TABLE addresses AS SELECT customer_id, product_id % 9 AS zone, ordered_at AS dbt_valid_from,
    lead(ordered_at) OVER (PARTITION BY customer_id ORDER BY ordered_at) AS dbt_valid_to
    FROM orders QUALIFY dbt_valid_to IS DISTINCT FROM ordered_at;"""
_LABELS = f"""CREATE TABLE labels AS SELECT customer_id, ordered_at AS seen_at,
    if(seen_at < '{ANCHOR}', amount, NULL) AS y FROM orders"""
_MODEL = f"CREATE TABLE model AS FROM rt_fit({CHURN})"
_SAVED = f"CREATE TEMP TABLE saved AS FROM rt_predict({CHURN})"
_CHILD_TABLE = """SELECT id, customer_id, ordered_at AS happened_at, hash(id, {i}) % 99 AS size
    FROM orders WHERE hash(id, {i}) % 10 = 0"""

GROWTH_CASES = {
    "binary": _grow_rows(f"rt_predict({CHURN})"),
    "classes": _grow_rows(f"rt_predict({_build_forecast('mode(products.category)')})"),
    "ranking": _grow_rows(f"rt_predict({_build_forecast('list(orders.product_id)')})"),
    "time_until": _grow_rows(f"rt_predict({_build_forecast('time_until(orders.*)', ', steps := 3')})"),
    "fill-in": _grow_rows(f"rt_predict('orders', 'amount', {_LATEST_ROWS})"),
    "class fill-in": _grow_rows(f"rt_predict('orders', 'kind', {_LATEST_ROWS})", _KIND),
    "imputation": _grow_rows("rt_predict('orders', 'amount')", "UPDATE orders SET amount = NULL WHERE id % 49 = 0"),
    "end date": _grow_rows(f"rt_predict('orders', 'shipped_at', '{ANCHOR}')", _LATE_CELLS),
    "label table": _grow_rows(f"rt_predict('labels', 'y', '{ANCHOR}', horizon := '7 days')", _LABELS),
    "row anchors": _grow_rows(
        f"rt_predict('orders', 'sum(orders.amount)', {_ROW_ANCHOR}, horizon := '7 days', "
        f"via := ['orders.customer_id'], {_LATEST_ROWS})"
    ),
    "groups": _grow_rows("rt_labels('orders.(customer_id, kind)', 'sum(orders.amount)', horizon := '30 days')", _KIND),
    "late rows": _grow_rows(f"rt_predict({CHURN})", _LATE_ROWS),
    "late cells": _grow_rows(f"rt_predict({_build_forecast('sum(orders.fee)')})", _LATE_CELLS),
    "versions": _grow_rows(f"rt_predict({CHURN})", _VERSIONS),
    "self-link": _grow_rows(
        f"rt_predict('orders', 'amount', {_LATEST_ROWS}, links := ['orders.parent_id -> orders.id'])",
        _add_columns("orders", "if(id % 2 = 0, 0, id - 2) AS parent_id"),
    ),
    "new_rows": _grow_rows(
        "rt_predict('orders', 'amount', new_rows := 'basket')",
        "CREATE TEMP TABLE basket AS SELECT * REPLACE (-id AS id, NULL::TIMESTAMP AS ordered_at) "
        "FROM orders WHERE id % 49 = 1",
    ),
    "fitted": _grow_rows(f"rt_predict({CHURN}, fitted := 'model', rows := 'id % 20 = 0')", _MODEL),
    "rt_drift": _grow_rows(f"rt_drift({CHURN}, fitted := 'model')", _MODEL),
    "rt_monitor": _grow_rows(
        "rt_monitor('customers', 'count(orders.*) = 0', horizon := '30 days', predictions := 'saved')", _SAVED
    ),
    "rt_explain": _grow_rows(f"rt_explain({CHURN})"),
    "rt_evaluate": _grow_rows(f"rt_evaluate({CHURN}, folds := 1)"),
    "rt_context": _grow_rows(f"rt_context({CHURN})"),
    "siblings: last": _grow_rows(_build_sibling_labels("last(orders.amount)", _ROW_ANCHOR)),
    "siblings: list": _grow_rows(_build_sibling_labels("list(orders.kind)", _ROW_ANCHOR), _KIND),
    "siblings: mode": _grow_rows(_build_sibling_labels("mode(orders.kind)", _SHARED_ANCHOR), _KIND),
    "siblings: active": _grow_rows(_build_sibling_labels("count(orders.*)", f"{_SHARED_ANCHOR}, active := '9 days'")),
    "siblings: late cells": _grow_rows(_build_sibling_labels("sum(orders.fee)", _ROW_ANCHOR), _LATE_CELLS),
    "siblings: time_until": _grow_rows(_build_sibling_labels("time_until(orders.*)", f"{_ROW_ANCHOR}, steps := 2")),
    "event columns": _grow_schema(
        20, _repeat_columns("orders", "hash(id, {i}) % 100 / 7 AS measure_{i}"), f"rt_predict({CHURN})"
    ),
    "entity columns": _grow_schema(
        50, _repeat_columns("customers", "hash(id, {i}) % 100 AS measure_{i}"), f"rt_predict({CHURN})"
    ),
    "category columns": _grow_schema(
        8, _repeat_columns("orders", "'value ' || hash(id, {i}) % 5 AS kind_{i}"), f"rt_predict({CHURN})"
    ),
    "date columns": _grow_schema(
        4,
        _repeat_columns(
            "orders", "if(hash(id, {i}) % 5 > 0, ordered_at + to_days((hash(id, {i}) % 30)::INT), NULL) AS step_{i}_at"
        ),
        f"rt_predict({CHURN})",
    ),
    "child tables": _grow_schema(4, _repeat_tables(_CHILD_TABLE), f"rt_predict({CHURN})"),
    "unrelated tables": _grow_schema(
        20,
        _repeat_tables("SELECT range AS id, (hash(range, {i}) % 99)::BIGINT AS t{i}_id FROM range(200)"),
        "rt_schema()",
    ),
    "class count": _grow_schema(
        90,
        lambda n: _add_columns("orders", f"'kind ' || product_id % {n} AS kind"),
        f"rt_predict('orders', 'kind', {_LATEST_ROWS})",
    ),
    "items": _grow_schema(
        20_000,
        lambda n: (
            f"INSERT INTO products SELECT range, 'kind 0', 5 FROM range(2000, {n}); "
            f"UPDATE orders SET product_id = hash(id) % {n}"
        ),
        f"rt_predict({_build_forecast('list(orders.product_id)')})",
    ),
    "steps": _grow_call(
        10, lambda n: f"rt_predict({_build_forecast('sum(orders.amount)', f', steps := {n}', '2 days')})"
    ),
    "time_until steps": _grow_call(
        10, lambda n: f"rt_predict({_build_forecast('time_until(orders.*)', f', steps := {n}', '2 days')})"
    ),
    "anchors": _grow_call(
        3,
        lambda n: (
            f"rt_labels('customers', 'count(orders.*)', list_transform(range({n}), "
            f"lambda i: DATE '{ANCHOR}' - i::INTEGER), horizon := '30 days')"
        ),
    ),
    "windows": _grow_call(70, lambda n: f"rt_labels({_build_forecast('count(orders.*)', _AMONG, f'{700 // n} days')})"),
    "aggregates": _grow_call(
        3,
        lambda n: "rt_labels({})".format(
            _build_forecast(" + ".join(f"count(orders.*) FILTER (orders.amount > {i})" for i in range(n)))
        ),
    ),
}
