"""Measures rt_drift on real databases, one horizon after a fit: false alarms, and the rank of planted changes.

python -m benchmarks.accuracy.drift --data DIRECTORY [--split val] [--trials 12]
"""

import argparse
import logging
import random
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

import duckrt
from duckrt.common.sql_text import quote_identifier
from duckrt.pretraining.sources import load_relbench_database, read_manifest

THRESHOLD = 0.25
MIN_CHANGED_ROWS = 20
MIN_CHANGED_FRACTION = 0.5  # of the rows in scope must have a value that the change alters
# Database -> (the query's first arguments, its horizon in days)
QUERIES = {
    "berka-loans": ("'accounts', 'count(transactions.*) = 0'", 90),
    "movielens-small": ("'movies', 'count(ratings.*) = 0'", 90),
    "online-retail": ("'customers', 'count(invoices.*) = 0'", 30),
    "rel-f1": ("'drivers', 'count(results.*) = 0'", 180),
    "stack-ai": ("'users', 'count(posts.*) = 0'", 14),
    "stack-travel": ("'users', 'count(posts.*) = 0'", 90),
    "tennis-atp": ("'players', 'count(player_matches.*) = 0', via := ['player_matches.player_id']", 90),
}
# Change -> (the roles that it applies to, the changed value, a predicate on the values that it alters)
CHANGES = {
    "rescaled": (("number",), "{0} * 100", "TRY_CAST({0} AS DOUBLE) <> 0"),
    "new categories": (("text",), "'v2:' || md5({0}::VARCHAR)[:4]", "{0} IS NOT NULL"),
    "new NULLs": (("number", "text"), "CASE WHEN hash(rowid) % 2 = 0 THEN {0} END", "{0} IS NOT NULL"),
    "missing load": (("time",), "", "true"),
}


@dataclass(frozen=True)
class PlantedChange:
    kind: str
    table: str
    column: str
    select_sql: str  # the changed table, from the original one as `{}`


def open_database(directory: Path) -> tuple[DuckDBPyConnection, str]:
    """Return a connection with the manifest's schema as defaults, and the arguments of the database's query."""
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    source = load_relbench_database(con, directory)
    for name in ("keys", "links", "times"):
        con.execute(f"SET VARIABLE rt_{name} = ?", [getattr(source, name)])
    arguments, day_count = QUERIES[directory.name]
    return con, f"{arguments}, horizon := '{day_count} days'"


def list_changes(
    con: DuckDBPyConnection, columns: list[tuple[str, str]], fit_time: datetime, anchor: datetime
) -> list[PlantedChange]:
    """List each change that applies to `columns`. In a table with times, it alters only the rows after the fit."""
    roles = con.execute("SELECT table_name, column_name, role FROM rt_schema(infer := false)").fetchall()
    time_names = {table: quote_identifier(column) for table, column, role in roles if role == "time"}
    changes = []
    for table, column, role in roles:
        name = quote_identifier(column)
        time_name = time_names.get(table)
        scope_sql = f"{time_name} >= '{fit_time}' AND {time_name} < '{anchor}'" if time_name else "true"
        for kind, (applicable_roles, value_sql, is_altered_sql) in CHANGES.items():
            if role not in applicable_roles or (table, column) not in columns:
                continue
            ((row_count, altered_count),) = con.execute(
                f"SELECT count(*), count(*) FILTER ({is_altered_sql.format(name)}) "
                f"FROM {quote_identifier(table)} WHERE {scope_sql}"
            ).fetchall()
            if altered_count < max(MIN_CHANGED_ROWS, MIN_CHANGED_FRACTION * row_count):
                continue
            changed_sql = f"CASE WHEN {scope_sql} THEN {value_sql.format(name)} ELSE {name} END"
            select_sql = f"SELECT * REPLACE ({changed_sql} AS {name}) FROM {{}}"
            if not value_sql:
                select_sql = f"FROM {{}} WHERE ({scope_sql}) IS NOT true"
            changes.append(PlantedChange(kind, table, column, select_sql))
    return changes


def run_trial(con: DuckDBPyConnection, drift_sql: str, change: PlantedChange) -> tuple[bool, bool]:
    """Return whether the changed column is the first result row, and whether it passes THRESHOLD."""
    table = quote_identifier(change.table)
    con.execute(f"CREATE TEMP TABLE {table} AS {change.select_sql.format(f'memory.main.{table}')}")
    rows = con.execute(drift_sql).fetchall()
    con.execute(f"DROP TABLE temp.main.{table}")
    index = [row[:2] for row in rows].index((change.table, change.column))
    if index or rows[index][2] <= THRESHOLD:
        print(f"  {change.kind}: {rows[index]} is row {index + 1}; the first is {rows[0]}")
    return index == 0, rows[index][2] > THRESHOLD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--trials", type=int, default=12, help="for each database")
    options = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    alarms: list[bool] = []
    results: dict[str, list[tuple[bool, bool]]] = {kind: [] for kind in CHANGES}
    for name, (_, day_count) in QUERIES.items():
        con, arguments = open_database(options.data / name)
        fit_time = datetime.fromisoformat(str(read_manifest(options.data / name)[f"{options.split}_timestamp"]))
        anchor = fit_time + timedelta(day_count)
        con.execute(f"CREATE TABLE model AS FROM rt_fit({arguments}, anchor := '{fit_time}', head := 'none')")
        drift_sql = f"FROM rt_drift({arguments}, anchor := '{anchor}', fitted := 'model')"
        rows = con.execute(drift_sql).fetchall()
        alarms += [row[2] > THRESHOLD for row in rows]
        print(f"{name}: {len(rows)} columns, over {THRESHOLD}: {[row for row in rows if row[2] > THRESHOLD]}")
        changes = list_changes(con, [row[:2] for row in rows], fit_time, anchor)
        for change in random.Random(name).sample(changes, min(options.trials, len(changes))):
            results[change.kind].append(run_trial(con, drift_sql, change))
        con.close()
    print(f"Unchanged: {sum(alarms)} of {len(alarms)} columns are over {THRESHOLD}")
    for kind, trials in {**results, "all": [trial for each in results.values() for trial in each]}.items():
        first_count = sum(is_first for is_first, _ in trials)
        alarm_count = sum(is_alarm for _, is_alarm in trials)
        print(f"{kind}: {len(trials)} trials, {first_count} ranked first, {alarm_count} over {THRESHOLD}")


if __name__ == "__main__":
    main()
