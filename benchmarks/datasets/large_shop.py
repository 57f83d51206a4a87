"""Writes a generated shop and its churn task as a RelBench directory, so that duckrt and the peers can both run it."""

import argparse
from pathlib import Path

import duckdb
import yaml

from benchmarks.datasets.shop_variants import ANCHOR, build_shop_sql

TABLES = {
    "customers": {"pkey": "id", "time_col": "signed_up_at"},
    "products": {"pkey": "id"},
    "orders": {"pkey": "id", "time_col": "ordered_at", "fkeys": {"customer_id": "customers", "product_id": "products"}},
}
LABELS = """
SELECT id AS customer_id, timestamp, (NOT EXISTS (
    FROM orders WHERE orders.customer_id = c.id AND ordered_at > timestamp AND ordered_at <= timestamp + INTERVAL 30 DAY
))::INTEGER AS churn
FROM customers c, timestamps"""
TASK = {
    "kind": "forecast",
    "task_type": "binary_classification",
    "entity_table": "customers",
    "entity_col": "customer_id",
    "target_col": "churn",
    "time_col": "timestamp",
    "timedelta": "30 days",
    "sql": LABELS,
}
WINDOWS_BACK = {"train": [5, 4, 3, 2], "val": [1], "test": [0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.datasets.large_shop", description=__doc__)
    parser.add_argument("data", type=Path, help="then run benchmarks.relbench on it with --protocol rolling")
    parser.add_argument("--customers", type=int, default=100_000)
    args = parser.parse_args()
    directory = args.data / "large-shop"
    task = directory / "tasks" / "churn"
    for path in (directory / "db", task):
        path.mkdir(parents=True)
    (directory / "manifest.yaml").write_text(yaml.safe_dump({"tables": TABLES, "test_timestamp": ANCHOR}))
    (task / "manifest.yaml").write_text(yaml.safe_dump(TASK))
    with duckdb.connect() as con:
        con.execute(build_shop_sql(args.customers))
        for table in TABLES:
            con.table(table).write_parquet(str(directory / "db" / f"{table}.parquet"))
        for split, windows in WINDOWS_BACK.items():
            days = f"SELECT TIMESTAMP '{ANCHOR}' - to_days(30 * unnest({windows})) AS timestamp"
            con.execute(f"CREATE OR REPLACE TABLE timestamps AS {days}")
            con.sql(LABELS).write_parquet(str(task / f"{split}.parquet"))


if __name__ == "__main__":
    main()
