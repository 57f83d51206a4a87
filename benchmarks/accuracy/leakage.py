"""Measures the leakage checks: false alarms and cost on honest data, and what planted leaks do to the true AUROC.

python -m benchmarks.accuracy.leakage alarms --data DIRECTORY [DIRECTORY ...]
python -m benchmarks.accuracy.leakage fill-ins --data DIRECTORY [DIRECTORY ...]
python -m benchmarks.accuracy.leakage leaks
"""

import argparse
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection
from sklearn.metrics import roc_auc_score

import duckrt
from benchmarks.accuracy.schema_inference import iter_databases
from benchmarks.datasets import leaky_shop
from benchmarks.harness.protocols import Settings, prepare
from benchmarks.harness.tasks import find_tasks
from duckrt.common.sql_text import quote_identifier
from duckrt.pretraining.sources import read_manifest
from duckrt.pretraining.synthetic import generate_database
from duckrt.schema.types import NUMERIC_FAMILIES, get_type_family

CHURN = f"'customers', 'count(orders.*) = 0', '{leaky_shop.ANCHOR}', horizon := '60 days'"
TRUTH = f"""SELECT id, id NOT IN (SELECT customer_id FROM orders
            WHERE ordered_at > '{leaky_shop.ANCHOR}'
            AND ordered_at <= DATE '{leaky_shop.ANCHOR}' + 60) FROM customers"""


class StageRecorder(logging.Handler):
    """Keeps the seconds that the last call logged for each of its stages."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        logger = logging.getLogger("duckrt")
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "duckrt" and isinstance(record.args, dict):
            self.seconds = record.args


def connect() -> DuckDBPyConnection:
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    return con


def generate_databases(count: int) -> Iterator[tuple[str, DuckDBPyConnection]]:
    for seed in range(count):
        with connect() as con:
            source = generate_database(con, seed)
            for name in ("keys", "links", "times"):
                con.execute(f"SET VARIABLE rt_{name} = ?", [getattr(source, name)])
            yield source.name, con


def count_false_positives(sources: Iterator[tuple[str, DuckDBPyConnection]], stages: StageRecorder) -> None:
    column_count = excluded_count = 0
    for name, con in sources:
        rows = con.execute(
            "SELECT * EXCLUDE (available_at) FROM rt_schema() WHERE role NOT IN ('key', 'link', 'time')"
        ).fetchall()
        excluded = [row for row in rows if (row[2], row[4]) == ("skipped", "inferred")]
        column_count = column_count + len(rows)
        excluded_count = excluded_count + len(excluded)
        print(f"{name}: {len(excluded)} of {len(rows)} columns left out, in {stages.seconds.get('leakage', 0):.2f} s")
        for table, column, *_, note in excluded:
            print(f"  {table}.{column}: {note}")
    print(f"In all, {excluded_count} of {column_count} columns")


def list_suite_findings(directory: Path, stages: StageRecorder) -> None:
    """The verdicts at each task's own anchor. Where there are none, the checks cannot have changed its error."""
    for task in find_tasks(directory, []) if any(directory.glob("*/tasks")) else ():
        with connect() as con:
            call = prepare(con, task, Settings())[0].split(" FROM rt_predict", 1)[1].removesuffix(" GROUP BY ALL")
            call = re.sub(r", (k := \d+|rows := '([^']|'')*')", "", call)
            con.execute(f"FROM rt_context{call[:-1]}, rows := 'false')").fetchall()
            seconds = stages.seconds.get("leakage", 0)
            notices = con.execute("FROM rt_notices() WHERE notice LIKE '%was left out%'").fetchall()
            print(f"{task}, in {seconds:.2f} s: {' '.join(text for (text,) in notices) or 'nothing left out'}")


def list_fill_in_findings(directories: list[Path]) -> None:
    """In each timed table, set the first numeric column to NULL in the newest tenth of the rows, and fill it in."""
    table_count = 0
    column_count = 0
    excluded_count = 0
    for directory, con in iter_databases(directories):
        for table, spec in read_manifest(directory)["tables"].items():
            if not spec.get("time_col"):
                continue
            table_sql = quote_identifier(table)
            time_sql = quote_identifier(spec["time_col"])
            id_columns = {spec.get("pkey"), spec["time_col"], *(spec.get("fkeys") or {})}
            types = dict(con.execute(f"SELECT column_name, column_type FROM (DESCRIBE {table_sql})").fetchall())
            columns = [name for name in types if name not in id_columns]
            target = next((name for name in columns if get_type_family(types[name]) in NUMERIC_FAMILIES), None)
            if target is None:
                continue
            target_sql = quote_identifier(target)
            con.execute(f"""
                CREATE OR REPLACE TEMP TABLE fill_in AS SELECT * REPLACE (
                    if({time_sql} < (SELECT quantile_disc({time_sql}, 0.9) FROM {table_sql}), {target_sql}, NULL)
                    AS {target_sql}) FROM {table_sql}""")
            try:
                con.execute(
                    "SELECT count(*) FROM rt_labels('fill_in', ?, tables := ['fill_in'], times := ?)",
                    [target_sql, [f"fill_in.{time_sql}"]],
                ).fetchall()
            except duckdb.InvalidInputException as error:
                print(f"{directory.name}, {table}.{target}: skipped. {error}")
                continue
            notices = con.execute("FROM rt_notices() WHERE notice LIKE '%unlabeled%'").fetchall()
            table_count += 1
            column_count += len(columns) - 1
            excluded_count += len(notices)
            for (notice,) in notices:
                print(f"{directory.name}, {table}.{target}: {notice}")
    print(f"In all, {excluded_count} of {column_count} columns in {table_count} tables")


def measure_planted_leaks(customers: int, kinds: list[str], unguarded: bool, stages: StageRecorder) -> None:
    def compute_auroc(con: DuckDBPyConnection, truth: dict[int, bool], include: list[str]) -> float:
        rows = con.execute(f"SELECT id, probability FROM rt_predict({CHURN}, include := ?)", [include]).fetchall()
        return 100 * float(roc_auc_score([truth[key] for key, _ in rows], [score for _, score in rows]))

    def measure(kind: str | None, deleted: bool) -> Iterator[float]:
        with connect() as con:
            leaky_shop.create_shop(con, customers)
            truth = dict(con.execute(TRUTH).fetchall())
            names = []
            if kind in leaky_shop.COLUMNS:
                names = [f"customers.{name}" for name in leaky_shop.plant_columns(con, [kind])]
            elif kind:
                names = [leaky_shop.plant_table(con, kind)]
            if deleted:
                leaky_shop.delete_future(con)
            yield compute_auroc(con, truth, [])
            if unguarded and deleted:
                yield compute_auroc(con, truth, names)

    (clean,) = measure(None, False)
    start = time.perf_counter()
    list(measure(None, False))
    print(
        f"Clean: AUROC {clean:.2f}; guards take {stages.seconds['leakage']:.2f} of {time.perf_counter() - start:.2f} s"
    )
    print("| Leak | Guarded | Guarded, later rows deleted |" + " With `include` |" * unguarded)
    for kind in kinds:
        changes = [f"{value - clean:+.2f}" for deleted in (False, True) for value in measure(kind, deleted)]
        print(f"| {kind} | {' | '.join(changes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["alarms", "fill-ins", "leaks"])
    parser.add_argument("--data", type=Path, nargs="*", default=[], metavar="DIRECTORY")
    parser.add_argument("--generated", type=int, default=0, help="also judge this many synthetic databases")
    parser.add_argument("--customers", type=int, default=1000)
    parser.add_argument("--kinds", nargs="+", default=[*leaky_shop.COLUMNS, *leaky_shop.TABLES])
    parser.add_argument("--unguarded", action="store_true", help="also measure each leak with `include`")
    arguments = parser.parse_args()
    stages = StageRecorder()
    if arguments.measure == "leaks":
        measure_planted_leaks(arguments.customers, arguments.kinds, arguments.unguarded, stages)
    if arguments.measure == "fill-ins":
        list_fill_in_findings(arguments.data)
        return
    if arguments.data:
        count_false_positives(((directory.name, con) for directory, con in iter_databases(arguments.data)), stages)
    for directory in arguments.data:
        list_suite_findings(directory, stages)
    if arguments.generated:
        count_false_positives(generate_databases(arguments.generated), stages)


if __name__ == "__main__":
    main()
