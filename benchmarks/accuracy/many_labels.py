"""Fill-ins with 198,000 labels and a category of 3,000 values, beside the GROUP BY mean of that category."""

import argparse
import time

import duckdb
from sklearn.metrics import roc_auc_score

import duckrt

ROW_COUNT = 200_000
LABEL_COUNT = 198_000
CATEGORY_COUNT = 3000
SHOP_COUNT = 60_000

# Where the category is -> the columns of the target table
LAYOUTS = {
    "A text column": "'code ' || code AS brand",
    "A text column of timed rows": "'code ' || code AS brand, TIMESTAMP '2020-01-01' + to_minutes(id) AS sold_at",
    "An integer column": "code AS store",
    "A text column of a parent": "shop_id",
}


def create_tables(con: duckdb.DuckDBPyConnection) -> None:
    con.execute(f"""
        CREATE MACRO draw(key) AS hash(key) % 10000 / 10000;
        CREATE TABLE shops AS SELECT id, 'code ' || id % {CATEGORY_COUNT} AS town FROM range({SHOP_COUNT}) AS _(id);
        CREATE SCHEMA hidden;
        CREATE TABLE hidden.truth AS
        SELECT id, draw(id || 'noise') AS noise, (hash(id) % {SHOP_COUNT})::BIGINT AS shop_id,
               shop_id % {CATEGORY_COUNT} AS code,
               draw(id || 'luck') < 1 / (1 + exp(2.5 - 5 * draw(code || 'effect'))) AS outcome
        FROM range({ROW_COUNT}) AS _(id)""")


def compute_auroc(con: duckdb.DuckDBPyConnection, scores_sql: str) -> float:
    rows = con.execute(f"SELECT outcome, score FROM ({scores_sql}) JOIN hidden.truth USING (id)").fetchall()
    return float(roc_auc_score(*zip(*rows, strict=True)))


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.accuracy.many_labels", description=__doc__).parse_args()
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        create_tables(con)
        means_sql = f"SELECT code, avg(outcome::INTEGER) AS score FROM hidden.truth WHERE id < {LABEL_COUNT} GROUP BY 1"
        baseline_sql = f"SELECT id, score FROM hidden.truth JOIN ({means_sql}) USING (code) WHERE id >= {LABEL_COUNT}"
        print(f"GROUP BY mean: AUROC {compute_auroc(con, baseline_sql):.3f}")
        for layout, columns_sql in LAYOUTS.items():
            con.execute(f"""
                CREATE OR REPLACE TABLE sales AS
                SELECT id, noise, {columns_sql}, CASE WHEN id < {LABEL_COUNT} THEN outcome END AS returned
                FROM hidden.truth""")
            start = time.process_time()
            auroc = compute_auroc(con, "SELECT id, probability AS score FROM rt_predict('sales', 'returned')")
            print(f"{layout}: AUROC {auroc:.3f} in {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
